// How one op differs on CUDA from the CPU's kernel. ops/rules.py says what each part means.
#pragma once

#include <bitset>
#include <sstream>

#include "order/lines.h"
#include "tensors.h"

namespace emulator {

// The key under which Python registers what runs in place of the CPU's kernel.
constexpr DispatchKey kBodyKey = DispatchKey::PrivateUse3;

inline bool has_word(const std::string& words, const std::string_view& word) {
  return (" " + words + " ").find(" " + std::string(word) + " ") != std::string::npos;
}

// One of Python's, which torch has wrapped for an op that takes a tensor.
inline bool is_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

class Dtypes {
 public:
  explicit Dtypes(const std::string& names) {
    if (names == "all") members_.set();
    for (std::size_t i = 0; i < members_.size() && !names.empty(); ++i) {
      const auto dtype = static_cast<c10::ScalarType>(i);
      if (dtype != c10::ScalarType::Undefined && !c10::isQIntType(dtype))
        members_[i] = members_[i] || has_word(names, c10::getDtypeNames(dtype).first);
    }
  }

  // An op's dtype is that of its first tensor.
  bool has(const Tensor* first) const {
    return first ? members_[static_cast<int>(first->scalar_type())] : members_.all();
  }

 private:
  std::bitset<static_cast<int>(c10::ScalarType::NumOptions)> members_;
};

// See `Access` in order/history.h.
inline const char* label_of(const c10::FunctionSchema& schema) {
  std::string label = schema.name();
  for (const c10::Argument& argument : schema.arguments()) label += " " + argument.name();
  return order::interned(label);
}

struct Rule {
  Rule(const c10::OperatorHandle& op, const std::string& traits, const char* refused,
       const char* widened, const char* with_body)
      : label(label_of(op.schema())),
        refused(refused),
        widened(widened),
        with_body(with_body),
        is_random(op.hasTag(at::Tag::nondeterministic_seeded)),
        gives_number(op.hasTag(at::Tag::data_dependent_output)),
        waits(gives_number || op.hasTag(at::Tag::dynamic_output_shape)),
        reads_value(has_word(traits, "reads_value")),
        picks_slices(has_word(traits, "picks_slices")),
        picks_elements(has_word(traits, "picks_elements")),
        is_atomic(has_word(traits, "atomic")),
        is_copy(has_word(traits, "copy")),
        is_fill(has_word(traits, "fill")),
        is_indexing(has_word(traits, "indexing")),
        is_scaled_sum(has_word(traits, "scaled_sum")),
        is_division(has_word(traits, "division")),
        is_softmax(has_word(traits, "softmax")),
        is_product(has_word(traits, "product")),
        takes_host_tensors(has_word(traits, "host_tensors")),
        takes_host_numbers(has_word(traits, "host_numbers") ||
                           !op.schema().name().starts_with("aten::")) {}

  const char* label;
  Dtypes refused, widened, with_body;
  bool is_random, gives_number, waits, reads_value, picks_slices, picks_elements, is_atomic;
  bool is_copy, is_fill, is_indexing, is_scaled_sum, is_division, is_softmax, is_product;
  bool takes_host_tensors, takes_host_numbers;
};

}  // namespace emulator
