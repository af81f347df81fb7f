// What a launch's stores replace, so that an autotuner's configs can each start from the same.
#pragma once

#include <map>

#include "core/address_space.h"

class SavedPages {
 public:
  struct Page {
    std::vector<Byte> before;
    std::map<Index, Index> writers;  // For each view, the first instruction to write through it.
  };

  // Must come before the run is written.
  void save(const Instruction& instruction, const Run& run) {
    const Allocation& allocation = *run.view->allocation;
    for (Address start = run.address & -kSize; start < run.address + run.bytes(); start += kSize) {
      const Address begin = std::max(start, allocation.begin);
      const Address end = std::min(start + kSize, allocation.end);
      Page& page = pages[begin];
      if (page.before.empty()) page.before.assign(bytes_at(begin), bytes_at(end));
      page.writers.try_emplace(run.view->number, instruction.number);
    }
  }

  std::map<Address, Page> pages;

 private:
  static constexpr Index kSize = 1 << 14;
};
