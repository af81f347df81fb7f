// Notes where two lanes of one program meet at an address with no barrier between them.
//
// Whether those lanes belong to different threads is the compiler's choice, so the verdict is left
// to _checks/barriers.py, which asks it.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "address_space.h"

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
             bool is_read_by_all) {
    const Index unit = run.view->allocation->unit;
    const int unit_shift = __builtin_ctzll(unit);
    const int lane_shift = __builtin_ctzll(run.width) - unit_shift;
    const Index first = run.address >> unit_shift;
    const Index count = run.bytes() >> unit_shift;
    // Accesses of one size give the same lane to the same thread.
    const Index size = instruction.in[0].lanes;
    for (Index done = 0; done < count;) {
      Page& page = page_for((first + done) / kPageUnits, unit_shift);
      const Index start = (first + done) % kPageUnits;
      const Index stop = std::min(kPageUnits, start + count - done);
      for (Index slot = start; slot < stop; ++slot, ++done) {
        const Index lane = run.lane + (done >> lane_shift);
        const Visit now{static_cast<std::uint32_t>(instruction.number + 1),
                         static_cast<std::uint32_t>(is_read_by_all ? kAllThreads : size + lane)};
        const auto meet = [&](const Visit& earlier) {
          if (earlier.instruction == 0 || earlier.thread == now.thread) return;
          note(program, run, earlier, now, (first + done) << unit_shift);
        };
        meet(page.stores[slot]);
        if (writes) {
          meet(page.loads[slot]);
          page.stores[slot] = now;
        } else {
          page.loads[slot] = now;
        }
      }
    }
  }

  void forget_accesses() {
    if (pages_.empty()) return;
    pages_.clear();
    latest_ = nullptr;
  }

  std::map<std::pair<Index, Index>, Meeting> meetings;

 private:
  static constexpr Index kPageUnits = 256;
  // A window of the latest half million elements bounds the log's memory, at 8 MiB.
  static constexpr std::size_t kMostPages = 2048;
  static constexpr std::size_t kMostLanePairs = 1 << 14;
  static constexpr Index kAllThreads = 0;

  struct Visit {
    std::uint32_t instruction;  // Its number plus one, so that zero is no access.
    // The lane plus the number of lanes. That number is a power of two, so the sum tells both.
    std::uint32_t thread;

    Index lane() const { return thread == kAllThreads ? 0 : thread - lanes(); }
    Index lanes() const { return thread == kAllThreads ? 1 : 1u << (31 - __builtin_clz(thread)); }
  };

  struct Page {
    Visit loads[kPageUnits];
    Visit stores[kPageUnits];
  };

  Page& page_for(Index page, int unit_shift) {
    const Index key = page << 2 | unit_shift;
    if (latest_ && key == latest_key_) return *latest_;
    if (pages_.size() == kMostPages && !pages_.count(key)) pages_.clear();
    Page*& found = pages_[key];
    if (!found) {
      if (pool_.size() < pages_.size()) pool_.push_back(std::make_unique<Page>());
      found = pool_[pages_.size() - 1].get();
      *found = {};
    }
    latest_key_ = key;
    latest_ = found;
    return *found;
  }

  void note(const Program& program, const Run& run, Visit earlier, Visit later, Address address) {
    const auto [entry, is_new] =
        meetings.try_emplace({earlier.instruction - 1, later.instruction - 1});
    Meeting& meeting = entry->second;
    if (is_new) {
      meeting = {program.number, run.view->number, address, {}, {}};
      meeting.latest_partner.assign(later.lanes(), -1);
    }
    Index& partner = meeting.latest_partner[later.lane()];
    if (partner == earlier.lane() || meeting.lanes.size() == kMostLanePairs) return;
    partner = earlier.lane();
    meeting.lanes.insert({earlier.lane(), later.lane()});
  }

  std::unordered_map<Index, Page*> pages_;
  std::vector<std::unique_ptr<Page>> pool_;
  Index latest_key_ = 0;
  Page* latest_ = nullptr;
};
