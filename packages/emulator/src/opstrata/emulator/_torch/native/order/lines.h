// Find the lines of the user's Python from which the GPU is being given work.
#pragma once

#include <array>
#include <string>

#include "state.h"

namespace emulator::order {

// Mirrored by `RawLine` in binding.py.
struct Line {
  const char* file = nullptr;
  Index number = 0;

  bool operator==(const Line&) const = default;
};

// The innermost, and the one that called it. Either may be missing.
using Lines = std::array<Line, 2>;

// Takes the GIL, and so must not be called with the lock held. It runs no Python code.
Lines users_lines();

// A copy that lasts, and is the same for equal texts.
const char* interned(const std::string& text);

}  // namespace emulator::order
