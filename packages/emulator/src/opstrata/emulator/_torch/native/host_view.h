// One op's tensors as the CPU's kernel sees them, and its results as the GPU's.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include "tensors.h"

namespace emulator {

// Tensors that are the same, or share a storage, stay so on both sides.
class HostView {
 public:
  // What a graph holds must not keep its memory.
  explicit HostView(bool keeps_memory = true) : keeps_memory_(keeps_memory) {}

  IValue to_host(const IValue& value) {
    if (is_cuda_device(value)) return c10::Device(c10::kCPU);
    return map_tensors(value, [this](const Tensor& each) { return to_host(each); });
  }

  // Once the kernel has run: it may have resized an argument, or given it other memory.
  void update_arguments() {
    for (const auto& [device, host] : storages_) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(adopt(host));
      device.set_nbytes(host.nbytes());
    }
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const auto& [device, host] = tensors_[i];
      c10::Storage storage = to_device(host.storage());
      if (!device.storage().is_alias_of(storage))
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset()) {
        take_layout(device, host);
      }
    }
  }

  // With `is_argument`, a result that was on the host all along stays there.
  Tensor to_device(const Tensor& result, bool is_argument) {
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(result)) return device;
    }
    if (is_argument) return result;
    if (result.layout() != c10::kStrided || result.is_quantized() || result.is_nested())
      unsupported("an emulated GPU has no sparse, quantized or strided nested tensors");
    return tensor_over(to_device(result.storage()), DispatchKey::CUDA, result);
  }

  // Whether a part of any tensor so far may never have been written.
  bool has_poisoned_storage = false;

 private:
  Tensor to_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) return host;
    }
    Tensor host = tensor_over(to_host(tensor.storage()), DispatchKey::CPU, tensor);
    tensors_.emplace_back(tensor, host);
    // A storage can be resized under its tensors. The GPU would fault, and the host would crash.
    if (tensor.numel() && !tensor._is_zerotensor()) {
      const std::size_t needed = at::detail::computeStorageNbytes(
          tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
      TORCH_CHECK(needed <= tensor.storage().nbytes(), "a tensor of shape ", tensor.sizes(),
                  " reaches past its storage, which has ", tensor.storage().nbytes(), " bytes");
    }
    return host;
  }

  c10::Storage to_host(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) return host;
    }
    void* address = storage.mutable_data();
    c10::DataPtr data(address, c10::kCPU);
    if (address && storage.nbytes()) {
      BlockRef block = block_of(storage);
      TORCH_CHECK(block, "this tensor is not in the emulated GPU's memory. One that is on a real ",
                  "GPU cannot be used inside an emulate() block");
      has_poisoned_storage |= block->is_poisoned;
      if (keeps_memory_) data = borrow(std::move(block), address, c10::kCPU);
    }
    storages_.emplace_back(storage,
                           storage_over(std::move(data), storage.nbytes(), c10::GetCPUAllocator()));
    return storages_.back().second;
  }

  c10::Storage to_device(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) return device;
    }
    storages_.emplace_back(device_storage(adopt(storage), storage.nbytes()), storage);
    return storages_.back().first;
  }

  const bool keeps_memory_;
  // Each pair has the GPU's first.
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> storages_;
  c10::SmallVector<std::pair<Tensor, Tensor>, 6> tensors_;
};

}  // namespace emulator
