// What a launch does to each byte of the tensors that it writes, and what they held before. With
// that an autotuner's configs can each start from the same memory.
#pragma once

#include <map>

#include "core/address_space.h"

class SavedPages {
 public:
  // Mirrored in saved_pages.py. A byte's higher bits say which of the page's writers wrote it.
  static constexpr Byte kReadFirst = 1, kPadding = 2;
  static constexpr int kWriterShift = 2;  // They are numbered from 1.

  struct Writer {
    Index view;
    Index instruction;  // The first to write through that view.
  };

  struct Page {
    std::vector<Byte> before, marks;
    std::vector<Writer> writers;
  };

  void note_read(const Run& run) {
    for_each_part(run, [](Page&, Address, Byte* marks, Index count) {
      for (Index i = 0; i < count; ++i) marks[i] = marks[i] ? marks[i] : kReadFirst;
    });
  }

  // Must come before the run is written.
  void note_write(const Instruction& instruction, const Run& run) {
    const Extent& tensor = run.view->extents.front();
    const bool may_stray = run.view->spare_end && tensor.room_at(run.address) < run.bytes();
    for_each_part(run, [&](Page& page, Address address, Byte* marks, Index count) {
      const Byte writer = number_of(page, {run.view->number, instruction.number}) << kWriterShift;
      for (Index i = 0; i < count; ++i) marks[i] = (marks[i] & kReadFirst) | writer;
      for (Index i = 0; may_stray && i < count; ++i)
        marks[i] |= tensor.room_at(address + i) ? 0 : kPadding;
    });
  }

  std::map<Address, Page> pages;

 private:
  static constexpr Index kSize = 1 << 16;
  static constexpr Index kMostWriters = 255 >> kWriterShift;

  template <class Visit>
  void for_each_part(const Run& run, const Visit& visit) {
    const Allocation& allocation = *run.view->allocation;
    for (Address address = run.address; address < run.address + run.bytes();) {
      const Address begin = std::max(address & -kSize, allocation.begin);
      const Address end = std::min((address & -kSize) + kSize, allocation.end);
      Page& page = pages[begin];
      if (page.before.empty()) {
        page.before.assign(bytes_at(begin), bytes_at(end));
        page.marks.resize(end - begin);
      }
      const Index count = std::min(end, run.address + run.bytes()) - address;
      visit(page, address, &page.marks[address - begin], count);
      address += count;
    }
  }

  static Index number_of(Page& page, Writer writer) {
    for (std::size_t i = 0; i < page.writers.size(); ++i) {
      if (page.writers[i].view == writer.view) return i + 1;
    }
    if (std::ssize(page.writers) < kMostWriters) page.writers.push_back(writer);
    return page.writers.size();
  }
};
