// What a survey counts: how often each block of a kernel runs, and the sectors that it touches.
// See _lowering/survey.py.
#pragma once

#include <queue>

#include "core/address_space.h"

constexpr Index kDistances = 64;

// Mirrored by `AccessCounts` in survey.py, which explains the fields.
struct AccessCounts {
  Index view = -1;
  Index bytes, sectors, cache_lines, requests, strays;
  Index first_touches, from_l1;
  Index distances[kDistances];
};

class Census {
 public:
  // Puts back what the survey has written.
  ~Census();

  void start(Program& program);
  void finish(const Program& program);
  void note_block(Program& program, const Instruction& note);
  void note_access(Program& program, const Instruction& note);

  std::vector<Index> blocks;
  std::vector<AccessCounts> accesses;
  Index heaviest_program = 0;  // In lanes.

 private:
  struct Overwritten {
    Address address;
    Index width;
    std::uint64_t bytes;
  };

  void save(Program& program, const Instruction& note, Index width);

  std::vector<Overwritten> overwritten_;
  // When each of the GPU's places for a program is free again.
  std::priority_queue<Index, std::vector<Index>, std::greater<>> free_at_;
};
