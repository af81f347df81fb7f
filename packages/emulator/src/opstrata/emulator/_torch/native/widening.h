// Compute half precision in float32 and round once, where the CPU would not.
#pragma once

#include "rule.h"

namespace emulator {

inline void call_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

// A half precision, real or complex, and the wider types in which it is computed.
class Widening {
 public:
  explicit Widening(c10::ScalarType dtype) : real_(c10::toRealValueType(dtype)) {}

  bool is_narrow(c10::ScalarType dtype) const { return c10::toRealValueType(dtype) == real_; }

  c10::ScalarType wide(c10::ScalarType dtype) const {
    if (!is_narrow(dtype)) return dtype;
    return c10::isComplexType(dtype) ? c10::kComplexFloat : c10::kFloat;
  }

  c10::ScalarType narrow(c10::ScalarType dtype) const {
    if (dtype == c10::kComplexFloat) return c10::toComplexType(real_);
    return dtype == c10::kFloat ? real_ : dtype;
  }

 private:
  c10::ScalarType real_;
};

// The op's `dtype` argument, if it has one and that is given.
inline IValue* dtype_argument(const c10::FunctionSchema& schema, Stack& stack) {
  const auto position = schema.argumentIndexWithName("dtype");
  return position && !stack[*position].isNone() ? &stack[*position] : nullptr;
}

inline void call_widened(const c10::OperatorHandle& op, Stack& stack, Widening widening) {
  std::vector<std::pair<Tensor, Tensor>> written;  // Each argument, and its wide copy.
  for (std::size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    stack[i] = map_tensors(stack[i], [&](const Tensor& tensor) {
      if (!widening.is_narrow(tensor.scalar_type())) return tensor;
      Tensor copy = tensor.to(widening.wide(tensor.scalar_type()));
      if (is_written(argument)) written.emplace_back(tensor, copy);
      return copy;
    });
  }
  if (IValue* dtype = dtype_argument(op.schema(), stack))
    *dtype = widening.wide(dtype->toScalarType());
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
      return tensor.to(widening.narrow(tensor.scalar_type()));
    });
  }
}

// Widening must not hide a mismatch of dtypes, nor change how they are promoted. With
// `promotes`, a tensor of no dimensions counts as a number, unless all are such.
inline bool has_other_precision(const Stack& stack, const Tensor& first, bool promotes) {
  const Widening widening(first.scalar_type());
  bool found = false;
  for (const IValue& value : stack) {
    for_each_tensor(value, [&](const Tensor& each) {
      if (is_number(each) || (promotes && first.dim() && !each.dim())) return;
      const bool is_float = each.is_floating_point() || each.is_complex();
      found |= is_float && !widening.is_narrow(each.scalar_type());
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

inline bool is_inexact_number(const Tensor& operand, c10::ScalarType dtype) {
  if (operand.dim() || operand.scalar_type() == dtype || operand.is_complex()) return false;
  const double number = operand.item<double>();
  if (dtype == c10::kBFloat16) return number != static_cast<float>(c10::BFloat16(number));
  return number != static_cast<float>(c10::Half(number));
}

// Before it adds, the CPU rounds alpha, its product and any number to half precision.
inline bool is_sum_rounded_once(const Stack& stack, c10::ScalarType dtype) {
  return stack[2].toScalar().equal(1) && !is_inexact_number(stack[0].toTensor(), dtype) &&
         !is_inexact_number(stack[1].toTensor(), dtype);
}

inline bool is_widened(const c10::FunctionSchema& schema, const Rule& rule, Stack& stack,
                       const Tensor* first) {
  if (!first || !rule.widened.has(first)) return false;
  if (rule.is_product && is_thin_product(stack)) return false;
  if (rule.is_scaled_sum && is_sum_rounded_once(stack, first->scalar_type())) return false;
  const IValue* dtype = dtype_argument(schema, stack);
  if (dtype && !Widening(first->scalar_type()).is_narrow(dtype->toScalarType())) return false;
  return !has_other_precision(stack, *first, rule.takes_host_numbers);
}

}  // namespace emulator
