// One of torch's ops as a piece of work: what it reads and writes, by its schema and its rule.
#pragma once

#include "order/guards.h"
#include "order/indexed.h"
#include "order/work.h"
#include "rule.h"

namespace emulator::order {

// Whether the driver can copy as it is. Otherwise torch goes through a temporary tensor.
inline bool is_plain_copy(const Tensor& one, const Tensor& other) {
  return one.dtype() == other.dtype() && one.sizes() == other.sizes() &&
         one.is_non_overlapping_and_dense() &&
         (one.strides() == other.strides() || (one.is_contiguous() && other.is_contiguous()));
}

// Whether a `non_blocking` copy leaves the host's tensor for the GPU to touch later. If not, an
// upload has read it, and a download has written it, by the time that the call returns.
// A change of dtype makes no difference, since torch then converts on the GPU.
inline bool is_deferred(const Tensor& on_host, const Tensor& on_gpu) {
  const BlockRef block = on_host.numel() ? block_at(on_host.const_data_ptr()) : BlockRef();
  if (!block || block->device != kPinned) return false;
  return is_plain_copy(on_host, on_gpu) ||
         (on_host.is_contiguous() && on_host.numel() == on_gpu.numel());
}

// Made before the op runs, and finished after.
class OpWork {
 public:
  // With `are_aliases`, the tensors stand on the host for the GPU's, as in a graph's step.
  OpWork(const c10::FunctionSchema& schema, const Rule& rule, Stack arguments, bool are_aliases)
      : schema_(schema), rule_(rule), arguments_(std::move(arguments)), are_aliases_(are_aliases) {
    for_each_argument([&](std::size_t number, const Tensor& tensor, const BlockRef& block) {
      open_to_gpu(block);
      if (is_written(schema_.arguments()[number])) remember(tensor, *block);
    });
  }

  ~OpWork() { close_to_gpu(); }

  void finish(const Stack& results) {
    Work work{rule_.label, current_stream(thread.device), !is_drivers_copy()};
    for_each_argument([&](std::size_t number, const Tensor& tensor, const BlockRef& block) {
      ByteSet bytes = number == 0 ? bytes_of_first(tensor) : bytes_of(tensor);
      if (bytes.empty()) return;
      const Index argument = number;
      if (reads(number)) work.uses.push_back({block, {argument, Mode::kRead, false, bytes}});
      if (is_written(schema_.arguments()[number]))
        work.uses.push_back({block, {argument, mode_of_write(tensor), false, std::move(bytes)}});
    });
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (schema_.returns()[i].alias_info()) continue;
      for_each_tensor(results[i], [&](const Tensor& result) {
        if (BlockRef block = block_on_gpu(result))
          work.uses.push_back({std::move(block), {-1, Mode::kWrite, false, bytes_of(result)}});
      });
    }
    check(std::move(work));
  }

 private:
  // A tensor is copied before it is written, to tell a rewrite, if it spans no more than this.
  static constexpr Index kMostRemembered = 1 << 16, kMostRememberedInRace = 1 << 26;

  struct Before {
    const void* address;
    std::string bytes;
  };

  static ByteSet bytes_of(const Tensor& tensor) {
    return strided_bytes(reinterpret_cast<Index>(tensor.const_data_ptr()), tensor.itemsize(),
                         tensor.sizes(), tensor.strides());
  }

  template <class Visit>
  void for_each_argument(const Visit& visit) const {
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      for_each_tensor(arguments_[i], [&](const Tensor& tensor) {
        if (const BlockRef block = block_on_gpu(tensor)) visit(i, tensor, block);
      });
    }
  }

  // Null if the GPU does not touch the tensor.
  BlockRef block_on_gpu(const Tensor& tensor) const {
    if (!tensor.numel() || tensor._is_zerotensor()) return {};
    if (tensor.is_cuda() || are_aliases_) return block_at(tensor.const_data_ptr());
    if (!rule_.is_copy) return {};
    const Tensor& target = arguments_[0].toTensor();
    const bool is_read_by_host = target.is_cuda() && !is_deferred(tensor, target);
    return is_read_by_host ? BlockRef() : block_at(tensor.const_data_ptr());
  }

  ByteSet bytes_of_first(const Tensor& tensor) const {
    if (tensor.dim() == 0) return bytes_of(tensor);
    if (rule_.is_indexing) return bytes_by_indices(tensor, arguments_[1].toListRef());
    if (rule_.picks_slices)
      return bytes_of_slices(tensor, arguments_[1].toInt(), arguments_[2].toTensor());
    if (rule_.picks_elements)
      return bytes_of_elements(tensor, arguments_[1].toInt(), arguments_[2].toTensor());
    return bytes_of(tensor);
  }

  bool reads(std::size_t number) const {
    const c10::Argument& argument = schema_.arguments()[number];
    if (!is_written(argument)) return true;
    return !argument.is_out() && !rule_.is_copy && !rule_.is_fill && !rule_.is_random &&
           !rule_.is_atomic;
  }

  bool is_drivers_copy() const {
    if (!rule_.is_copy) return false;
    const Tensor &target = arguments_[0].toTensor(), &source = arguments_[1].toTensor();
    return target.device() != source.device() || is_plain_copy(target, source);
  }

  void remember(const Tensor& tensor, const Block& block) {
    const Index span =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    const char* address = static_cast<const char*>(tensor.const_data_ptr());
    if (span > kMostRememberedInRace || address + span > block.begin + block.size) return;
    if (span <= kMostRemembered || has_rival(block, current_stream(thread.device)))
      before_.push_back({address, std::string(address, span)});
  }

  Mode mode_of_write(const Tensor& tensor) const {
    if (rule_.is_atomic) return Mode::kAtomic;
    const std::size_t span =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    for (const auto& [address, bytes] : before_) {
      if (address == tensor.const_data_ptr() && bytes.size() == span)
        return std::memcmp(address, bytes.data(), span) ? Mode::kWrite : Mode::kRewrite;
    }
    return Mode::kWrite;
  }

  const c10::FunctionSchema& schema_;
  const Rule& rule_;
  const Stack arguments_;
  const bool are_aliases_;
  std::vector<Before> before_;
};

}  // namespace emulator::order
