// Walk the tensors on an op's stack, and make one tensor over another's memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace emulator {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = torch::jit::Stack;

// Calls `visit` with each defined tensor in a value, which may be a list, or a list of lists.
template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& member : value.toListRef()) for_each_tensor(member, visit);
  }
}

// The value with each defined tensor replaced. A list is copied, since it may be the caller's.
template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& member : value.toListRef()) changed.push_back(map_tensors(member, change));
  return changed;
}

inline const Tensor* first_tensor(c10::ArrayRef<IValue> values) {
  const Tensor* first = nullptr;
  for (const IValue& value : values) {
    for_each_tensor(value, [&](const Tensor& each) { first = first ? first : &each; });
    if (first) break;
  }
  return first;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline bool is_cuda_device(const IValue& value) {
  return value.isDevice() && value.toDevice().is_cuda();
}

inline void take_layout(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(),
                                                      source.storage_offset());
}

// A tensor like this one, in other memory and for another backend.
inline Tensor tensor_over(c10::Storage storage, DispatchKey key, const Tensor& like) {
  c10::DispatchKeySet keys(key);
  if (like._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  take_layout(made, like);
  if (like.is_conj()) made._set_conj(true);
  if (like.is_neg()) made._set_neg(true);
  return made;
}

inline c10::Storage storage_over(c10::DataPtr data, std::size_t size, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), size, std::move(data), allocator, /*resizable=*/true};
}

inline c10::Storage device_storage(c10::DataPtr data, std::size_t size) {
  c10::Storage storage = storage_over(std::move(data), size, device_allocator());
  list_storage(storage);
  return storage;
}

}  // namespace emulator
