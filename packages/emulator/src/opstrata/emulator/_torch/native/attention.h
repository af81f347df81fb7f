// Which kernel `scaled_dot_product_attention` takes on the GPU.
#pragma once

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>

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

// By the rules of torch's own kernels. cuDNN's is never chosen, unless it is the only one allowed.
inline std::int64_t choose_attention(const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                     double, bool is_causal, std::optional<double>, bool is_gqa) {
  using Backend = at::SDPBackend;
  constexpr int kWidestFlashHead = 256;
  const at::Context& context = at::globalContext();
  const bool is_half = c10::isReducedFloatingType(query.scalar_type());
  const bool has_mask = mask && mask->defined();

  if (context.userEnabledFlashSDP() && is_half && !has_mask &&
      has_fused_shapes(query, key, value, is_gqa) && value.sym_size(3) == query.sym_size(3) &&
      query.sym_size(3) <= kWidestFlashHead &&
      (!is_causal || query.sym_size(2) == key.sym_size(2))) {
    return static_cast<std::int64_t>(Backend::flash_attention);
  }
  const int alignment = is_half ? 8 : 4;
  if (context.userEnabledMemEfficientSDP() && (is_half || query.scalar_type() == at::kFloat) &&
      has_fused_shapes(query, key, value, false) && query.sym_size(3) % alignment == 0 &&
      value.sym_size(3) % alignment == 0 && (!has_mask || mask->sym_stride(-1) == 1)) {
    return static_cast<std::int64_t>(Backend::efficient_attention);
  }
  TORCH_CHECK(context.userEnabledMathSDP() || (context.userEnabledCuDNNSDP() && is_half),
              "No available kernel. Aborting execution.");
  return static_cast<std::int64_t>(Backend::math);
}

}  // namespace emulator
