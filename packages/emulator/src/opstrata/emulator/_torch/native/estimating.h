// While a call's time is estimated, only small ops are computed, and Python hears of them all.
#pragma once

#include <random>

#include "computing.h"

namespace emulator {

// Integers may steer later work, as the ids of experts do, so more is spent on them.
constexpr Index kMostFloatsComputed = Index{1} << 20;
constexpr Index kMostIntegersComputed = Index{1} << 25;

inline bool is_worth_computing(const c10::FunctionSchema& schema, const Rule& rule,
                               const Stack& arguments, const Stack& results) {
  if (rule.is_fill && arguments[0].toTensor().is_non_overlapping_and_dense() &&
      (arguments.size() == 1 || is_zero(arguments[1]))) {
    return true;  // It only gives pages back.
  }
  const bool picks = rule.is_indexing || rule.picks_slices || rule.picks_elements;
  Index elements = 0;
  bool gives_integers = false;
  for (std::size_t i = picks; i < arguments.size(); ++i)
    for_each_tensor(arguments[i], [&](const Tensor& tensor) { elements += tensor.numel(); });
  for (std::size_t i = 0; i < results.size(); ++i) {
    for_each_tensor(results[i], [&](const Tensor& tensor) {
      gives_integers |= c10::isIntegralType(tensor.scalar_type(), true);
      if (!is_written(schema.returns()[i])) elements += tensor.numel();
    });
  }
  return elements <= (gives_integers ? kMostIntegersComputed : kMostFloatsComputed);
}

// Random bits that are finite in every float type, and in bfloat16 and float32 between 0 and 1.
inline const std::vector<std::uint16_t>& noise() {
  static const std::vector<std::uint16_t> made = [] {
    std::vector<std::uint16_t> halves(pages::kLeastMapped / 2);
    std::minstd_rand random;
    for (std::uint16_t& half : halves) {
      half = 0x3B80 + (random() >> 4) % 0x400;
      if ((half & 0x7F) == 0x7F) --half;
    }
    return halves;
  }();
  return made;
}

// New memory may never be computed. Its floats are noise, so that a choice by them is a random one,
// and its integers are zeros, which are fit to be indices.
inline void make_up_values(const Tensor& fresh) {
  char* begin = static_cast<char*>(fresh.storage().mutable_data());
  const std::size_t size = fresh.storage().nbytes();
  if (!size || block_of(fresh.storage())->is_captured) return;
  const bool is_mapped = size >= pages::kLeastMapped;
  if (!fresh.is_floating_point()) {
    if (is_mapped) return pages::zero(begin, size);
    std::memset(begin, 0, size);
    return;
  }
  static const int file = pages::file_of(noise());
  const std::size_t done = is_mapped ? pages::map_copies(file, begin, size) : 0;
  for (std::size_t at = done; at < size; at += pages::kLeastMapped)
    std::memcpy(begin + at, noise().data(), std::min(pages::kLeastMapped, size - at));
}

// Gives whether any of the op's inputs were made up. See `_hear_of_op` in estimating.py.
inline bool tell_of_op(const c10::OperatorHandle& op, const Stack& arguments, const Stack& results,
                       bool is_computed, bool waits) {
  static const auto hear =
      c10::Dispatcher::singleton().findSchemaOrThrow("_emulator::hear_of_op", "");
  const auto listed = [](const Stack& values) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const IValue& value : values) list.push_back(value.isGenerator() ? IValue() : value);
    return list;
  };
  Stack stack{op.schema().name(), op.schema().overload_name(),
              listed(arguments),  listed(results),
              is_computed,        waits};
  hear.callBoxedForDispatchKey(kBodyKey, stack);
  return stack[0].toBool();
}

}  // namespace emulator
