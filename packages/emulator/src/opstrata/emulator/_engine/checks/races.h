// Finds races between the programs of a launch.
//
// Each 16 bytes of a written allocation have one 4-byte cell, which says who has touched them. A
// cell is split, into one for each element, only while its elements' histories differ.
#pragma once

#include <optional>

#include "checks/ordering.h"
#include "core/address_space.h"

// A rewrite is a store of what memory holds already. Its order matters only beside a real change.
enum class Touch : std::uint32_t { kRead, kRewrite, kWrite, kAtomic };

class RaceDetector {
 public:
  explicit RaceDetector(Launch& launch) : launch_(launch) {}

  void start(const Program& program);
  void finish(const Program& program);

  // Must come before each instruction's runs. Only an access that depends on a signal, by a branch,
  // a mask or its address, can rely on the order that the signal gave.
  void begin_access(Program& program, const Instruction& instruction, bool follows_signal);
  // `stored` is what a store is about to write, and null for any other access.
  void touch(const Run& run, Touch touch, const Byte* stored = nullptr);

  Ordering ordering;

  static constexpr Index kMostSegments = Index{1} << 27;

 private:
  using Cell = std::uint32_t;

  // A cell's top two bits say what the rest of it is.
  enum Tag : Cell { kEmpty, kEntry, kList, kSplit };
  static Tag tag_of(Cell cell) { return static_cast<Tag>(cell >> 30); }
  static Cell payload_of(Cell cell) { return cell & ((1u << 30) - 1); }
  static Cell cell_of(Tag tag, std::size_t payload);

  // One program's touch. With `is_shared`, other programs have touched it in the same way.
  struct Entry {
    Segment segment;
    Touch touch;
    bool is_shared;

    static Entry of(Cell cell) {
      return {payload_of(cell) >> 3, static_cast<Touch>(cell & 3), (cell & 4) != 0};
    }
    Cell cell() const {
      return cell_of(kEntry, segment << 3 | is_shared << 2 | static_cast<Cell>(touch));
    }
  };

  struct Node {
    Entry entry;
    Cell rest;
    Cell rest_of_other_touch;  // Skips the entries that touch as this one does.
  };

  struct Verdict {
    Cell next;
    std::optional<Entry> race;
    std::optional<Entry> weakly_ordered;
    std::optional<Entry> repeated;
    const EarlySignal* early_signal;
  };

  void touch_part(const Run& run, Cell& cell, Address granule, Address begin, Address end);
  Cell advanced(const Run& run, Cell cell, Address begin, Address end);
  Cell advanced_afresh(const Run& run, Cell cell, Address begin, Address end);
  Verdict judge(Cell cell, Touch touch);
  Cell with_touch(Cell cell, Touch touch);
  Cell joined(const Entry& entry, Cell rest);
  Node node_of(Cell cell) const;
  Index program_of(const Entry& entry) const;
  bool is_own(const Entry& entry) const;

  Launch& launch_;
  std::vector<Node> nodes_;
  std::vector<Cell> split_cells_;
  std::vector<Cell> free_splits_[17];  // By the number of cells in the split.

  // The access that is being checked.
  Program* program_ = nullptr;
  Index instruction_ = 0;
  bool follows_signal_ = false;
  Segment segment_ = 0;
  Touch touch_ = Touch::kRead;
  const Byte* stored_ = nullptr;
  // Neighbouring cells mostly have one history, so the latest step is remembered.
  static constexpr Cell kNoCell = ~Cell{0};
  Cell latest_before_ = kNoCell;
  Cell latest_after_ = 0;
};
