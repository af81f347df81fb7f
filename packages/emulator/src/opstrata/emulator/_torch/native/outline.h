// Give an op's results their shapes without running it, as in a capture.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/class_type.h>
#include <ATen/core/function.h>

#include "computing.h"
#include "estimating.h"
#include "host_view.h"
#include "order/op_work.h"
#include "python.h"

namespace emulator {

// A kernel in Python leaves its exception set, even once that has been caught here.
inline void clear_python_error() {
  const HeldGil held;
  PyErr_Clear();
}

inline Tensor empty_on_device(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                              c10::ScalarType dtype) {
  Tensor made = at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                                  c10::DispatchKeySet(DispatchKey::CUDA), dtype);
  list_storage(made.storage());
  if (settings.is_estimating) make_up_values(made);
  return made;
}

class Outline {
 public:
  Outline(const c10::OperatorHandle& op, const Rule& rule, const Stack& arguments)
      : op_(op), rule_(rule), arguments_(arguments) {}

  // New ones are allocated and left unwritten. An `out=` is resized.
  Stack results() {
    const c10::FunctionSchema& schema = op_.schema();
    if (schema.returns().empty()) return {};
    if (schema.returns().size() == 1 && is_written(schema.arguments()[0])) return {arguments_[0]};
    Stack results = run_for_shapes();
    for (IValue& result : results)
      result = map_tensors(result, [this](const Tensor& twin) { return real(twin); });
    return results;
  }

 private:
  Stack run_for_shapes() {
    try {
      return run_on_twins(c10::kMeta);
    } catch (const std::exception&) {
      // It has no meta kernel, or is called wrongly. Running it shows which.
      clear_python_error();
      return run_on_twins(c10::kCPU);
    }
  }

  Stack run_on_twins(c10::Device device) {
    twins_.clear();
    Stack stack;
    for (const IValue& argument : arguments_) {
      if (is_cuda_device(argument)) {
        stack.emplace_back(device);
      } else if (argument.isGenerator()) {
        stack.emplace_back();
      } else {
        stack.push_back(map_tensors(argument, [&](const Tensor& t) { return twin(t, device); }));
      }
    }
    if (device.is_meta()) {
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &stack);
    } else {
      compute(op_, rule_, stack);
    }
    return stack;
  }

  // On the CPU it holds zeros, which are fit to be indices.
  Tensor twin(const Tensor& tensor, c10::Device device) {
    if (!tensor.is_cuda()) return tensor;
    const auto make = [&](auto empty) {
      return Tensor(empty(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
    };
    Tensor made;
    if (device.is_meta()) {
      made = make([](auto... layout) { return at::detail::empty_strided_meta(layout...); });
    } else {
      made = make([](auto... layout) { return at::detail::empty_strided_cpu(layout...); });
      if (made.numel()) std::memset(made.mutable_data_ptr(), 0, made.storage().nbytes());
    }
    twins_.emplace_back(tensor, made);
    return made;
  }

  Tensor real(const Tensor& result) {
    for (const auto& [argument, twin] : twins_) {
      if (!twin.is_same(result)) continue;
      if (argument.sizes() != twin.sizes()) argument.resize_(twin.sizes());
      return argument;
    }
    return empty_on_device(result.sizes(), result.strides(), result.scalar_type());
  }

  const c10::OperatorHandle& op_;
  const Rule& rule_;
  const Stack& arguments_;
  std::vector<std::pair<Tensor, Tensor>> twins_;  // Each argument, and what stands in for it.
};

// One op of a CUDA graph. It holds addresses and numbers, and keeps no tensor alive.
class Step {
 public:
  Step(const c10::OperatorHandle& op, const Rule& rule, const Stack& arguments,
       const Stack& results)
      : op_(op), rule_(rule), device_(thread.device) {
    HostView view(/*keeps_memory=*/false);
    for (const IValue& argument : arguments)
      arguments_.push_back(
          view.to_host(map_tensors(argument, [this](auto& t) { return kept(t); })));
    for (const IValue& result : results)
      results_.push_back(view.to_host(map_tensors(result, [this](auto& t) { return kept(t); })));
  }

  void replay() const {
    const OnDevice on_device(device_);
    if (settings.is_estimating) {
      const bool is_computed = is_worth_computing(op_.schema(), rule_, arguments_, results_);
      tell_of_op(op_, arguments_, results_, is_computed, /*waits=*/false);
      if (!is_computed) return;
    }
    {
      order::OpWork work(op_.schema(), rule_, arguments_, /*are_aliases=*/true);
      Stack stack = arguments_;
      compute(op_, rule_, stack);
      store(stack);
      work.finish(results_);
    }
    order::report_races();
  }

  std::vector<const void*> addresses;  // Of each tensor that it touches.

 private:
  void store(const Stack& values) const {
    for (std::size_t i = 0; i < values.size(); ++i) {
      c10::SmallVector<Tensor, 2> targets;
      for_each_tensor(results_[i], [&](const Tensor& target) { targets.push_back(target); });
      std::size_t number = 0;
      for_each_tensor(values[i], [&](const Tensor& value) {
        if (number == targets.size()) return;
        const Tensor& target = targets[number++];
        if (target.is_same(value) || !target.numel()) return;
        if (value.numel() == target.numel()) target.copy_(value.reshape(target.sizes()));
      });
    }
  }

  // A number from the host is baked in. Pinned memory is read anew, if it is copied from.
  Tensor kept(const Tensor& tensor) {
    if (!tensor.is_cuda() && !rule_.is_copy) {
      Tensor number = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        number.unsafeGetTensorImpl()->set_wrapped_number(true);
      return number;
    }
    if (tensor.numel()) addresses.push_back(tensor.const_data_ptr());
    return tensor;
  }

  const c10::OperatorHandle op_;
  const Rule rule_;
  const c10::DeviceIndex device_;
  Stack arguments_, results_;
};

}  // namespace emulator
