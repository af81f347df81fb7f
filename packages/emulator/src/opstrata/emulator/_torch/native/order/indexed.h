// The bytes of a tensor that an op reaches through indices. The op has run, so they are in range.
#pragma once

#include <ATen/ExpandUtils.h>

#include "byte_map.h"
#include "order/strided.h"
#include "tensors.h"

namespace emulator::order {

using c10::DimVector;
using c10::IntArrayRef;

// Calls `visit` for each element of a shape, with its offsets under two sets of strides.
template <class Visit>
void walk(IntArrayRef sizes, IntArrayRef first, IntArrayRef second, const Visit& visit,
          Index at_first = 0, Index at_second = 0) {
  if (sizes.empty()) return visit(at_first, at_second);
  for (Index i = 0; i < sizes[0]; ++i, at_first += first[0], at_second += second[0]) {
    if (sizes.size() == 1) {
      visit(at_first, at_second);
    } else {
      walk(sizes.slice(1), first.slice(1), second.slice(1), visit, at_first, at_second);
    }
  }
}

// Offsets into a tensor, in elements, laid out as a dense tensor of this shape.
struct Offsets {
  DimVector shape;
  std::vector<Index> values;

  DimVector strides_in(IntArrayRef broadcast) const {
    DimVector strides(broadcast.size());
    for (Index i = 1, stride = 1; i <= std::ssize(shape); stride *= shape.end()[-i++])
      strides.end()[-i] = shape.end()[-i] == 1 ? 0 : stride;
    return strides;
  }

  Offsets operator+(const Offsets& other) const {
    Offsets sum{at::infer_size_dimvector(shape, other.shape)};
    walk(
        sum.shape, strides_in(sum.shape), other.strides_in(sum.shape),
        [&](Index own, Index theirs) { sum.values.push_back(values[own] + other.values[theirs]); });
    return sum;
  }
};

// `alongside` has the strides with which the index's own position counts, as in `gather`.
inline Offsets offsets_of_index(const Tensor& tensor, Index dim, const Tensor& index,
                                IntArrayRef alongside) {
  Offsets offsets{DimVector(index.sizes())};
  offsets.values.reserve(index.numel());
  const void* data = index.const_data_ptr();
  const bool is_long = index.scalar_type() == c10::kLong;
  const Index size = tensor.size(dim), stride = tensor.stride(dim);
  walk(index.sizes(), index.strides(), alongside, [&](Index at, Index own) {
    const Index value = is_long ? static_cast<const std::int64_t*>(data)[at]
                                : static_cast<const std::int32_t*>(data)[at];
    offsets.values.push_back(own + (value < 0 ? value + size : value) * stride);
  });
  return offsets;
}

inline Offsets offsets_of_mask(const Tensor& tensor, Index dim, const Tensor& mask) {
  Offsets offsets;
  const auto* data = static_cast<const char*>(mask.const_data_ptr());
  walk(mask.sizes(), mask.strides(), tensor.strides().slice(dim, mask.dim()),
       [&](Index at, Index offset) {
         if (data[at]) offsets.values.push_back(offset);
       });
  offsets.shape = {std::ssize(offsets.values)};
  return offsets;
}

// A slice of these sizes at each offset.
inline footprint::ByteSet bytes_at_offsets(const Tensor& tensor, const Offsets& offsets,
                                           IntArrayRef sizes) {
  const Index address = reinterpret_cast<Index>(tensor.const_data_ptr()), width = tensor.itemsize();
  const footprint::ByteSet slice = strided_bytes(address, width, sizes, tensor.strides());
  footprint::ByteMap map;
  for (const Index offset : offsets.values) {
    slice.for_each(
        [&](Index begin, Index end) { map.mark(begin + offset * width, end + offset * width); });
  }
  return map.gathered();
}

// As in `tensor[indices]`.
inline footprint::ByteSet bytes_by_indices(const Tensor& tensor, c10::ArrayRef<IValue> indices) {
  Offsets offsets{{}, {0}};
  DimVector sizes(tensor.sizes());
  Index dim = 0;
  for (const IValue& each : indices) {
    if (!each.isTensor() || !each.toTensor().defined()) {
      ++dim;
      continue;
    }
    const Tensor& index = each.toTensor();
    if (index.itemsize() == 1) {
      offsets = offsets + offsets_of_mask(tensor, dim, index);
      for (Index i = 0; i < index.dim(); ++i) sizes[dim++] = 1;
    } else {
      offsets = offsets + offsets_of_index(tensor, dim, index, DimVector(index.dim()));
      sizes[dim++] = 1;
    }
  }
  return bytes_at_offsets(tensor, offsets, sizes);
}

// As in `index_select`.
inline footprint::ByteSet bytes_of_slices(const Tensor& tensor, Index dim, const Tensor& index) {
  DimVector sizes(tensor.sizes());
  sizes[c10::maybe_wrap_dim(dim, tensor.dim())] = 1;
  const Offsets offsets = offsets_of_index(tensor, dim, index, DimVector(index.dim()));
  return bytes_at_offsets(tensor, offsets, sizes);
}

// As in `gather`.
inline footprint::ByteSet bytes_of_elements(const Tensor& tensor, Index dim, const Tensor& index) {
  if (!index.numel()) return {};
  DimVector alongside(tensor.strides());
  alongside[c10::maybe_wrap_dim(dim, tensor.dim())] = 0;
  const Offsets offsets = offsets_of_index(tensor, dim, index, alongside);
  return bytes_at_offsets(tensor, offsets, DimVector(tensor.dim(), 1));
}

}  // namespace emulator::order
