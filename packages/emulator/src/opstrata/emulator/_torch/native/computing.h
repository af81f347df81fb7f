// Run an op on the host's tensors, and have it compute as CUDA's kernel does.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "generators.h"
#include "pages.h"
#include "rule.h"

namespace emulator {

// Nothing above the backends sees the emulator's own calls.
class Unobserved {
 public:
  Unobserved() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unobserved() { Functions::set_disabled_state(before_); }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  static constexpr c10::DispatchKeySet kObservers =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::python_ks | c10::functorch_transforms_ks |
      c10::DispatchKeySet({DispatchKey::FuncTorchDynamicLayerFrontMode,
                           DispatchKey::FuncTorchDynamicLayerBackMode, DispatchKey::Functionalize,
                           DispatchKey::PythonDispatcher, DispatchKey::PreDispatch,
                           DispatchKey::Tracer, DispatchKey::VmapMode});

  at::impl::TorchFunctionDisabledState before_ = Functions::get_disabled_state();
  c10::impl::ExcludeDispatchKeyGuard excluded_{kObservers};
};

inline void call_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

// In the next wider type, with one rounding at the end.
inline void call_widened(const c10::OperatorHandle& op, Stack& stack, c10::ScalarType narrow) {
  const c10::ScalarType wide = c10::isComplexType(narrow) ? c10::kComplexFloat : c10::kFloat;
  std::vector<std::pair<Tensor, Tensor>> written;  // Each argument, and its wide copy.
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    stack[i] = map_tensors(stack[i], [&](const Tensor& tensor) {
      if (tensor.scalar_type() != narrow) return tensor;
      Tensor copy = tensor.to(wide);
      if (is_written(argument)) written.emplace_back(tensor, copy);
      return copy;
    });
  }
  call_on_cpu(op, stack);
  for (const auto& [tensor, copy] : written) {
    if (tensor.sizes() != copy.sizes()) tensor.resize_(copy.sizes());
    tensor.copy_(copy);
  }
  for (IValue& result : stack) {
    result = map_tensors(result, [&](const Tensor& tensor) {
      for (const auto& [argument, copy] : written) {
        if (copy.is_same(tensor)) return argument;
      }
      return tensor.scalar_type() == wide ? tensor.to(narrow) : tensor;
    });
  }
}

// Widening must not hide a mismatch of dtypes, nor change how they are promoted.
inline bool has_wider_tensor(const Stack& stack, const Tensor& first) {
  bool found = false;
  for (const IValue& value : stack) {
    for_each_tensor(value, [&](const Tensor& each) {
      const bool is_float = each.is_floating_point() || each.is_complex();
      const bool is_number = each.unsafeGetTensorImpl()->is_wrapped_number();
      found |= is_float && !is_number && each.scalar_type() != first.scalar_type();
    });
  }
  return found;
}

// A few rows times the transpose of a dense matrix, as when a model decodes. For that the CPU sums
// in float32 by itself, and is faster than a copy of the weights would be.
inline bool is_thin_product(const Stack& stack) {
  constexpr Index kMostRows = 2;
  const std::size_t left = stack.size() >= 5 ? 1 : 0;  // addmm has its bias first.
  const Tensor &rows = stack[left].toTensor(), &weights = stack[left + 1].toTensor();
  return rows.dim() == 2 && weights.dim() == 2 && rows.size(0) <= kMostRows &&
         rows.stride(1) == 1 && weights.stride(0) == 1;
}

inline bool is_widened(const Rule& rule, const Stack& stack, const Tensor* first) {
  if (!first || !rule.widened.has(first)) return false;
  if (rule.is_product && is_thin_product(stack)) return false;
  if (rule.is_scaled_sum && stack[2].toScalar().equal(1)) return false;
  return !has_wider_tensor(stack, *first);
}

// Puts one of the CPU's generators in place of the GPU's, or else gives the seed for its default.
inline std::optional<std::uint64_t> draw(const c10::FunctionSchema& schema, Stack& stack) {
  const auto position = schema.argumentIndexWithName("generator");
  at::Generator given;
  if (position && stack[*position].isGenerator()) given = stack[*position].toGenerator();
  if (!given.defined()) given = default_generator(thread.device);
  auto* generator = dynamic_cast<Generator*>(given.unsafeGetGeneratorImpl());
  TORCH_CHECK(generator, "a real GPU's generator cannot be used inside an emulate() block");
  if (!position) return generator->draw();
  stack[*position] = at::detail::createCPUGenerator(generator->draw());
  return std::nullopt;
}

// Attention is tagged as random, and draws nothing unless it has dropout. Its backward never does.
inline bool draws(const c10::FunctionSchema& schema, const Stack& stack) {
  if (schema.name().ends_with("_backward")) return false;
  const auto dropout = schema.argumentIndexWithName("dropout_p");
  return !dropout || stack[*dropout].toDouble() > 0;
}

inline bool is_zero(const IValue& value) {
  if (!value.isInt() && !value.isDouble() && !value.isBool()) return false;
  const double number = value.toScalar().toDouble();
  return number == 0 && !std::signbit(number);
}

// Before a fill or a copy. Returns whether that has been done, by dropping the tensor's pages.
inline bool overwrite(const Rule& rule, const Stack& stack) {
  const Tensor& target = stack[0].toTensor();
  const BlockRef block = target.numel() ? block_of(target.storage()) : BlockRef();
  if (!block || !target.is_non_overlapping_and_dense()) return false;
  const Index size = target.nbytes();
  const BlockRef source = rule.is_copy ? block_of(stack[1].toTensor().storage()) : BlockRef();
  if (size == block->size && !block->pool && !(source && source->is_poisoned))
    block->is_poisoned = false;
  const bool zeroes = rule.is_fill && (stack.size() == 1 || is_zero(stack[1]));
  if (!zeroes || size < Index{pages::kLeastMapped} || block->lender) return false;
  pages::zero(static_cast<char*>(target.mutable_data_ptr()), size);
  return true;
}

// `stack` holds this op's arguments and nothing else. They are replaced by its results.
inline void compute(const c10::OperatorHandle& op, const Rule& rule, Stack& stack) {
  if ((rule.is_fill || rule.is_copy) && overwrite(rule, stack)) {
    stack.resize(1);
    return;
  }
  std::optional<SeededDefault> seeded;
  if (rule.is_random && draws(op.schema(), stack)) {
    if (const auto seed = draw(op.schema(), stack)) seeded.emplace(*seed);
  }
  const Tensor* first = first_tensor(stack);
  try {
    if (rule.with_body.has(first)) {
      op.callBoxedForDispatchKey(kBodyKey, stack);
    } else if (is_widened(rule, stack, first)) {
      call_widened(op, stack, first->scalar_type());
    } else {
      call_on_cpu(op, stack);
    }
  } catch (const c10::NotImplementedError& error) {
    tell("not on the CPU", 0, c10::str(op.operator_name(), ": ", error.what_without_backtrace()));
    throw;
  }
}

}  // namespace emulator
