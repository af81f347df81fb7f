// What CUDA checks before it runs an op: where its tensors are, and whether the host must wait.
#pragma once

#include "generators.h"
#include "rule.h"

namespace emulator {

[[noreturn]] inline void refuse_mixing(c10::Device one, c10::Device other) {
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two ",
              "devices, ", one, " and ", other, "!");
}

inline void check_indexing(c10::ArrayRef<IValue> arguments) {
  const c10::Device indexed = arguments[0].toTensor().device();
  for_each_tensor(arguments[1], [&](const Tensor& index) {
    TORCH_CHECK(index.is_cpu() || index.device() == indexed,
                "indices should be either on cpu or on the same device as the indexed tensor (",
                indexed, ")");
  });
}

// The GPU on which the op runs. Raises torch's own errors for what is elsewhere.
inline c10::DeviceIndex device_of_call(const c10::FunctionSchema& schema, const Rule& rule,
                                       c10::ArrayRef<IValue> arguments) {
  if (rule.is_indexing) check_indexing(arguments);
  std::optional<c10::Device> gpu;
  bool has_host_tensor = false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_cuda_device(arguments[i]) && !gpu)
      gpu = c10::Device(c10::kCUDA, resolved(arguments[i].toDevice().index()));
    if (rule.is_indexing && i == 1) continue;
    const bool may_be_number = rule.takes_host_numbers && !is_written(schema.arguments()[i]);
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) {
        has_host_tensor |= !is_number(tensor) && (!may_be_number || tensor.dim() > 0);
      } else if (!gpu) {
        gpu = tensor.device();
      } else if (tensor.device() != *gpu && !rule.is_copy) {
        refuse_mixing(*gpu, tensor.device());
      }
    });
  }
  for (const IValue& argument : arguments) {
    if (!argument.isGenerator() || !argument.toGenerator().defined()) continue;
    const c10::DeviceType found = argument.toGenerator().device().type();
    const c10::DeviceType wanted = gpu ? c10::kCUDA : c10::kCPU;
    TORCH_CHECK(found == wanted, "Expected a '", wanted, "' device type for generator but found '",
                found, "'");
  }
  if (!gpu) return thread.device;
  if (has_host_tensor && !rule.takes_host_tensors) refuse_mixing(*gpu, c10::kCPU);
  return resolved(gpu->index());
}

// A mask's elements are counted on the host, and what is on the host is first uploaded.
inline bool indexing_waits(c10::ArrayRef<IValue> arguments) {
  int count = 0, masks = 0, on_host = 0;
  for_each_tensor(arguments[1], [&](const Tensor& index) {
    ++count;
    masks += index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
    on_host += index.is_cpu();
  });
  const bool puts_host_number =
      arguments.size() > 3 && arguments[2].isTensor() && arguments[2].toTensor().is_cpu();
  const bool is_masked_fill = puts_host_number && count == 1 && masks && !arguments[3].toBool();
  return on_host || (!is_masked_fill && (masks || puts_host_number));
}

inline bool copy_waits(c10::ArrayRef<IValue> arguments, bool is_captured) {
  const Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
  if ((target.is_cuda() && source.is_cuda()) || !target.numel()) return false;
  if (is_captured) {
    const BlockRef block = block_of((target.is_cuda() ? source : target).storage());
    TORCH_CHECK(block && block->device == kPinned,
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
                "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
                "pin_memory=True.");
  }
  return !arguments[2].toBool();
}

inline bool host_waits(const c10::FunctionSchema& schema, const Rule& rule,
                       c10::ArrayRef<IValue> arguments, bool is_captured) {
  if (rule.is_copy) return copy_waits(arguments, is_captured);
  if (rule.is_indexing) return indexing_waits(arguments);
  if (rule.reads_value)
    return arguments[*schema.argumentIndexWithName("value")].toTensor().is_cuda();
  if (!rule.waits) return false;
  const auto known_size = schema.argumentIndexWithName("output_size");
  return !known_size || arguments[*known_size].isNone();
}

}  // namespace emulator
