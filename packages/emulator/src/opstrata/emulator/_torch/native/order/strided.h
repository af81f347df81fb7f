// The bytes of a strided tensor.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include "byte_set.h"

namespace emulator::order {

struct Axis {
  footprint::Index stride, count;
};

inline void append_runs(footprint::ByteSet& bytes, footprint::Index begin, footprint::Index run,
                        c10::ArrayRef<Axis> axes) {
  if (axes.empty()) return bytes.append(begin, begin + run);
  const auto [stride, count] = axes.back();
  if (axes.size() == 1) return bytes.append({begin, run, stride, count});
  for (footprint::Index i = 0; i < count; ++i)
    append_runs(bytes, begin + i * stride, run, axes.slice(0, axes.size() - 1));
}

// It must have an element. Where its dimensions interleave, all that they span counts.
inline footprint::ByteSet strided_bytes(footprint::Index address, footprint::Index itemsize,
                                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::SmallVector<Axis, 6> all, with_gaps;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && strides[i] > 0) all.push_back({strides[i] * itemsize, sizes[i]});
  }
  std::ranges::sort(all, {}, &Axis::stride);
  footprint::Index run = itemsize, span = itemsize;
  for (const Axis& axis : all) {
    const bool is_gapless = axis.stride < span || (axis.stride == span && with_gaps.empty());
    span += axis.stride * (axis.count - 1);
    if (is_gapless) {
      run = span;
      with_gaps.clear();
    } else if (!with_gaps.empty() &&
               axis.stride == with_gaps.back().stride * with_gaps.back().count) {
      with_gaps.back().count *= axis.count;
    } else {
      with_gaps.push_back(axis);
    }
  }
  footprint::ByteSet bytes;
  append_runs(bytes, address, run, with_gaps);
  return bytes;
}

}  // namespace emulator::order
