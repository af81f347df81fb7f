// Which kernel `scaled_dot_product_attention` takes on the GPU.
#pragma once

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace emulator {

inline bool has_fused_shapes(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, bool may_share_heads) {
  for (const at::Tensor* each : {&query, &key, &value}) {
    if (each->is_nested() || each->dim() != 4 || each->sym_stride(-1) != 1) return false;
    if (each->sym_size(0) != query.sym_size(0) || each->sym_size(2) == 0) return false;
  }
  if (key.sym_size(1) != value.sym_size(1) || key.sym_size(3) != query.sym_size(3)) return false;
  if (may_share_heads) return query.sym_size(1) % key.sym_size(1) == 0;
  return query.sym_size(1) == key.sym_size(1);
}

// By the rules of torch's own kernels. cuDNN's is chosen only where no other is allowed and fits.
inline at::SDPBackend attention_backend(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value,
                                        const std::optional<at::Tensor>& mask, bool is_causal,
                                        bool is_gqa) {
  using Backend = at::SDPBackend;
  constexpr int kWidestHead = 256;  // Of flash attention, and of cuDNN's.
  const at::Context& context = at::globalContext();
  const bool is_half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
  const bool has_mask = mask && mask->defined();
  const auto has_aligned_heads = [&] {
    const int alignment = is_half ? 8 : 4;
    return query.sym_size(3) % alignment == 0 && value.sym_size(3) % alignment == 0;
  };

  if (context.userEnabledFlashSDP() && is_half && !has_mask &&
      has_fused_shapes(query, key, value, is_gqa) && value.sym_size(3) == query.sym_size(3) &&
      query.sym_size(3) <= kWidestHead && (!is_causal || query.sym_size(2) == key.sym_size(2))) {
    return Backend::flash_attention;
  }
  if (context.userEnabledMemEfficientSDP() && (is_half || query.scalar_type() == at::kFloat) &&
      has_fused_shapes(query, key, value, false) && has_aligned_heads() &&
      (!has_mask || mask->sym_stride(-1) == 1)) {
    return Backend::efficient_attention;
  }
  if (context.userEnabledMathSDP()) return Backend::math;
  if (context.userEnabledCuDNNSDP() && is_half && has_fused_shapes(query, key, value, is_gqa) &&
      has_aligned_heads() && query.sym_size(3) <= kWidestHead &&
      !(has_mask && mask->requires_grad())) {
    return Backend::cudnn_attention;
  }
  return Backend::error;
}

// For the stub that `scaled_dot_product_attention` calls.
inline std::int64_t choose_attention(const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                     double, bool is_causal, std::optional<double>, bool is_gqa) {
  const at::SDPBackend backend = attention_backend(query, key, value, mask, is_causal, is_gqa);
  TORCH_CHECK(backend != at::SDPBackend::error, "No available kernel. Aborting execution.");
  return static_cast<std::int64_t>(backend);
}

// The kernel of `_fused_sdp_choice`, which has the same arguments.
inline void run_attention_choice(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  stack->emplace_back(choose_attention(
      arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toTensor(),
      arguments[3].toOptional<at::Tensor>(), 0, arguments[5].toBool(), {}, arguments[7].toBool()));
}

}  // namespace emulator
