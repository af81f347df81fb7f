// Run an op on the host's tensors, and have it compute as CUDA's kernel does.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "generators.h"
#include "pages.h"
#include "unwritten.h"
#include "widening.h"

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
  if (!block) return false;
  const bool copies_poison = rule.is_copy && may_be_unwritten(stack[1].toTensor());
  block->is_poisoned |= copies_poison && block->device != kPinned;
  if (!target.is_non_overlapping_and_dense()) return false;
  const Index size = target.nbytes();
  if (size == block->size && !block->pool && !copies_poison) block->is_poisoned = false;
  const bool zeroes = rule.is_fill && (stack.size() == 1 || is_zero(stack[1]));
  if (!zeroes || size < Index{pages::kLeastMapped} || block->lender) return false;
  pages::zero(static_cast<char*>(target.mutable_data_ptr()), size);
  return true;
}

inline bool divides_by_integer_zero(const Stack& stack) {
  const Tensor& divisor = stack[1].toTensor();
  if (divisor.is_floating_point() || divisor.is_complex()) return false;
  const Tensor dense = divisor.contiguous();
  const char* bytes = static_cast<const char*>(dense.const_data_ptr());
  const std::size_t size = dense.itemsize(), end = dense.nbytes();
  constexpr std::int64_t kZero = 0;
  for (std::size_t offset = 0; offset < end; offset += size) {
    if (std::memcmp(bytes + offset, &kZero, size) == 0) return true;
  }
  return false;
}

inline bool has_body(const Rule& rule, const Stack& stack, const Tensor* first) {
  if (!rule.with_body.has(first)) return false;
  if (rule.is_division) return divides_by_integer_zero(stack);
  return !rule.is_softmax || stack[2].toBool();
}

// After a copy from floats. The GPU saturates, where x86 gives the least integer for any float
// that is out of range.
template <class Integer>
void saturate(const Tensor& target, const Tensor& source) {
  using Limits = std::numeric_limits<Integer>;
  if (target.is_non_overlapping_and_dense()) {
    const Integer *begin = target.const_data_ptr<Integer>(), *end = begin + target.numel();
    if (std::find(begin, end, Limits::min()) == end) return;
  }
  const Tensor floats = source.to(c10::kDouble);
  target.masked_fill_(floats.ge(static_cast<double>(Limits::max())), Limits::max());
  const bool nan_is_zero = sizeof(Integer) < 8 && source.scalar_type() != c10::kDouble;
  target.masked_fill_(floats.isnan(), nan_is_zero ? 0 : Limits::min());
}

inline void copy(const c10::OperatorHandle& op, Stack& stack) {
  if (stack[0].toTensor().dtype() == stack[1].toTensor().dtype()) return call_on_cpu(op, stack);
  const Tensor target = stack[0].toTensor(), source = stack[1].toTensor();
  call_on_cpu(op, stack);
  if (source.is_floating_point()) {
    if (target.scalar_type() == c10::kInt) saturate<std::int32_t>(target, source);
    if (target.scalar_type() == c10::kLong) saturate<std::int64_t>(target, source);
  }
  keep_poison(target, source);
}

// The tables have each of these dtypes that only CUDA has, so CUDA would raise the same error.
inline bool lacks_ordinary_dtype(const std::string& message) {
  for (const char* name : {"Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16",
                           "Float", "Double", "ComplexFloat", "ComplexDouble"}) {
    if (message.find(c10::str("not implemented for '", name, "'")) != std::string::npos)
      return true;
  }
  return false;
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
  if (first && is_number(*first) && stack.size() > 1 && stack[1].isTensor())
    first = &stack[1].toTensor();  // As in `1 - x`.
  try {
    if (has_body(rule, stack, first)) {
      op.callBoxedForDispatchKey(kBodyKey, stack);
    } else if (is_widened(op.schema(), rule, stack, first)) {
      call_widened(op, stack, Widening(first->scalar_type()));
    } else if (rule.is_copy) {
      copy(op, stack);
    } else {
      call_on_cpu(op, stack);
    }
  } catch (const c10::NotImplementedError& error) {
    const std::string message = error.what_without_backtrace();
    if (!lacks_ordinary_dtype(message))
      tell("not on the CPU", 0, c10::str(op.operator_name(), ": ", message));
    throw;
  }
}

}  // namespace emulator
