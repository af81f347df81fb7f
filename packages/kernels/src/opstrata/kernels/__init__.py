"""The operator catalogue. Importing it registers each op as `opstrata::<name>`."""

from opstrata.kernels._activation import gelu_and_mul, silu_and_mul
from opstrata.kernels._attention import paged_attention
from opstrata.kernels._inductor import warmup
from opstrata.kernels._kv_cache import write_fp8_kv_cache, write_kv_cache
from opstrata.kernels._matmul import scaled_mm
from opstrata.kernels._moe import fused_moe, route_experts
from opstrata.kernels._norm import fused_add_rms_norm, rms_norm
from opstrata.kernels._penalties import apply_penalties, get_token_bin_counts_and_mask
from opstrata.kernels._quantize import quantize_fp8
from opstrata.kernels._rope import rope
from opstrata.kernels._sampling import sample
from opstrata.kernels._softmax import softmax
from opstrata.kernels._transformers import Patch, patch_model
from opstrata.kernels._varlen_attention import varlen_attention

__all__ = [
    "Patch",
    "apply_penalties",
    "fused_add_rms_norm",
    "fused_moe",
    "gelu_and_mul",
    "get_token_bin_counts_and_mask",
    "paged_attention",
    "patch_model",
    "quantize_fp8",
    "rms_norm",
    "rope",
    "route_experts",
    "sample",
    "scaled_mm",
    "silu_and_mul",
    "softmax",
    "varlen_attention",
    "warmup",
    "write_fp8_kv_cache",
    "write_kv_cache",
]
