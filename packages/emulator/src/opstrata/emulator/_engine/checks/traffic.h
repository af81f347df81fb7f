// Counts the bytes that a launch asks for, and those of them that memory must deliver.
#pragma once

#include "core/address_space.h"

struct Traffic {
  Index requested = 0;
  Index moved = 0;  // Leaves out what another program loaded first, which the cache would serve.

  // An element that several lanes of the load share counts once.
  void load(const Program& program, std::vector<Run> runs) {
    const auto by_address = [](const Run& a, const Run& b) { return a.address < b.address; };
    std::sort(runs.begin(), runs.end(), by_address);
    Address counted_to = 0;
    for (const Run& run : runs) {
      Allocation& allocation = *run.view->allocation;
      const Index unit = allocation.unit;
      std::uint32_t* readers =
          allocation.first_readers.cells((allocation.end - allocation.begin) / unit + 1);
      const Address end = run.address + run.bytes();
      for (Address address = std::max(run.address, counted_to); address < end; address += unit) {
        std::uint32_t& reader = readers[(address - allocation.begin) / unit];
        if (reader == 0) reader = program.number + 1;
        if (reader == program.number + 1) moved += unit;
        requested += unit;
      }
      counted_to = std::max(counted_to, end);
    }
  }

  void write(Index bytes) {
    requested += bytes;
    moved += bytes;
  }
};
