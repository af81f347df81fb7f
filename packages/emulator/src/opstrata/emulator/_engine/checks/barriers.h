// Notes where two lanes of one program meet at an address with no barrier between them.
//
// Whether those lanes belong to different threads is the compiler's choice, so the verdict is left
// to _checks/barriers.py, which asks it.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "core/address_space.h"

// Two instructions that met, and the pairs of their lanes that did.
struct Meeting {
  Index program;
  Index view;
  Address address;
  std::set<std::pair<Index, Index>> lanes;
  std::vector<Index> latest_partner;  // For each later lane, to spare most look-ups in `lanes`.
};

class BarrierLog {
 public:
  // With `is_read_by_all`, a scalar is loaded by every thread, so even its own lane is another's.
  void touch(const Program& program, const Instruction& instruction, const Run& run, bool writes,
             bool is_read_by_all);

  void forget_accesses() {
    if (pages_.empty()) return;
    pages_.clear();
    latest_ = nullptr;
  }

  std::map<std::pair<Index, Index>, Meeting> meetings;

 private:
  static constexpr Index kPageUnits = 256;

  // A lane plus its access's number of lanes. That is a power of two, so the sum tells both.
  // Accesses of one size give the same lane to the same thread, so equal holders are one thread.
  using Holder = std::uint32_t;

  // The latest loads, or the latest stores, of a page's elements. A holder of zero is none.
  struct Visits {
    Holder holders[kPageUnits];
    std::uint32_t instructions[kPageUnits];
  };

  struct Page {
    Visits loads;
    Visits stores;
  };

  Page& page_for(Index page, int unit_shift);
  Meeting& meeting_of(const Program& program, Index earlier, const Instruction& later,
                      const Run& run, Address address);

  std::unordered_map<Index, Page*> pages_;
  std::vector<std::unique_ptr<Page>> pool_;
  Index latest_key_ = 0;
  Page* latest_ = nullptr;
};
