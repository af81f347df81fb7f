// What a launch has read and written, as the machine hands it to the device.
#pragma once

#include "byte_set.h"

namespace footprint {

// Mirrored by `Mode` in _runtime/races.py. A rewrite is a write that leaves memory as it was.
enum class Mode : Index { kRead, kWrite, kRewrite, kAtomic };
constexpr int kModes = 4;

// The bytes that were touched in one way through one pointer.
struct Part {
  Index argument;  // The pointer's place among the kernel's.
  Mode mode;
  bool is_early;  // Whether that was ahead of `gdc_wait`.
  ByteSet bytes;
};

struct Footprint {
  std::vector<Part> parts;
  // Whether a program waited for the launch before while it still held back the launch after.
  bool holds_back = false;
};

}  // namespace footprint
