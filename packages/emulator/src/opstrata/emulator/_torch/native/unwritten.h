// Follow memory that was never written through torch's ops, so that a kernel's use of it shows.
#pragma once

#include "pages.h"
#include "tensors.h"

namespace emulator {

// Whether a part of its block may hold poison.
inline bool may_be_unwritten(const Tensor& tensor) {
  const BlockRef block = tensor.numel() ? block_of(tensor.storage()) : BlockRef();
  return block && block->is_poisoned;
}

inline void mark_as_maybe_unwritten(const IValue& value) {
  for_each_tensor(value, [](const Tensor& tensor) {
    const BlockRef block = tensor.is_cuda() ? block_of(tensor.storage()) : BlockRef();
    if (block && block->device != kPinned) block->is_poisoned = true;
  });
}

// The elements as integers of their size, and the poison as one of those.
inline std::pair<Tensor, Index> as_bits(const Tensor& tensor) {
  constexpr Index kEight = pages::kPoison * Index{0x0001000100010001};
  const Index size = tensor.itemsize();
  const c10::ScalarType type = size == 2 ? c10::kShort : size == 4 ? c10::kInt : c10::kLong;
  return {tensor.view(type), kEight >> (64 - 8 * size)};
}

// Any integer may be meant, so only in a float is it safe to put poison in place of a value.
inline bool can_show_poison(const Tensor& tensor) {
  return tensor.is_floating_point() && tensor.itemsize() >= 2 && !tensor.is_neg();
}

template <class T>
bool holds(const Tensor& dense, T wanted) {
  const T* values = static_cast<const T*>(dense.const_data_ptr());
  T found = 0;
  for (Index i = 0, count = dense.numel(); i < count; ++i) found |= values[i] == wanted;
  return found;
}

// After a copy to another dtype, which would make the poison an ordinary NaN.
inline void keep_poison(const Tensor& target, const Tensor& source) {
  if (target.dtype() == source.dtype() || !can_show_poison(target) || !can_show_poison(source))
    return;
  if (!may_be_unwritten(source) || !block_of(target.storage())) return;
  const Tensor dense = source.is_non_overlapping_and_dense() ? source : source.contiguous();
  const bool has_poison = source.itemsize() == 2 ? holds<std::uint16_t>(dense, pages::kPoison)
                          : source.itemsize() == 4
                              ? holds<std::uint32_t>(dense, pages::kPoison * 0x00010001u)
                              : holds<std::uint64_t>(dense, pages::kPoison * 0x0001000100010001u);
  if (!has_poison) return;
  const auto [source_bits, source_poison] = as_bits(source);
  const auto [target_bits, target_poison] = as_bits(target);
  target_bits.masked_fill_(source_bits.eq(source_poison).expand(target.sizes()), target_poison);
}

}  // namespace emulator
