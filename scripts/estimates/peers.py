"""The Triton kernels that vLLM and Liger have for the jobs of the catalogue's ops.

Each function takes an op's arguments, lays them out as the peer wants them, and gives its call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]


def rms_norm(x: Tensor, weight: Tensor) -> Call:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return lambda: LigerRMSNormFunction.apply(x, weight, 1e-6)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Call:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return lambda: LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6)


def silu_and_mul(x: Tensor) -> Call:
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return lambda: LigerFusedGateUpSiLUMulFunction.apply(x)


def gelu_and_mul(x: Tensor, **_: Any) -> Call:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    gate, up = (half.contiguous() for half in x.chunk(2, dim=-1))
    return lambda: LigerGELUMulFunction.apply(gate, up)


def rope(positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor) -> Call:
    from liger_kernel.ops.rope import LigerRopeFunction

    cos, sin = (half.repeat(1, 1, 2) for half in cos_sin_cache[positions].chunk(2, dim=-1))
    heads_first = [each.contiguous()[None].transpose(1, 2) for each in (query, key)]
    return lambda: LigerRopeFunction.apply(*heads_first, cos, sin)


def softmax(x: Tensor) -> Call:
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return lambda: LigerSoftmaxFunction.apply(x)


def quantize_fp8(x: Tensor, group_size: int) -> Call:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    # Contiguous rows would go to its CUDA kernel.
    padded = x.new_empty(len(x) + 1, x.shape[1] + 128)[: max(len(x), 2), : x.shape[1]]
    return lambda: per_token_group_quant_fp8(padded, group_size, use_ue8m0=False)


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, **_: Any) -> Call:
    from vllm.model_executor.layers.quantization.compressed_tensors import triton_scaled_mm

    scales = a_scale.reshape(-1, 1), b_scale.reshape(-1, 1)
    return lambda: triton_scaled_mm.triton_scaled_mm(a, b, *scales, torch.bfloat16)


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **_: Any
) -> Call:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    kind, scale = "fp8" if key_cache.itemsize == 1 else "auto", torch.ones((), device="cuda")
    tensors = key, value, key_cache, value_cache, slots
    return lambda: triton_reshape_and_cache_flash(*tensors, kind, scale, scale)


write_fp8_kv_cache = write_kv_cache


def paged_attention(query: Tensor, **others: Any) -> Call:
    starts = torch.arange(len(query) + 1, dtype=torch.int32, device="cuda")
    return varlen_attention(query, query_starts=starts, **others)


def varlen_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
) -> Call:
    """With the workspace and the threshold for splitting that vLLM's backend gives it."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    (_, heads, size), most_split, splits = query.shape, 128 // key_cache.shape[2], 16
    partial = [
        query.new_empty(most_split, heads, splits, *last).float() for last in ([size], [], [])
    ]
    tensors = query, key_cache, value_cache, torch.empty_like(query)
    lengths = query_starts, int(query_starts.diff().max()), seq_lens, int(seq_lens.max())
    options = scale, True, (-1, -1), page_table, 0, None, None, None, most_split, splits
    return lambda: unified_attention(*tensors, *lengths, *options, *partial)


def fused_moe(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Call:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return lambda: fused_experts(x, gate_up, down, weights.float(), ids)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, **_: Any) -> Call:
    """Its filters work in place on float32, and it leaves min-p to another kernel."""
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    scores, rows = logits.float(), torch.arange(len(logits), device="cuda")
    top_k = top_k.where(top_k > 0, logits.shape[1])

    def call() -> Tensor:
        kept = apply_top_k_top_p_triton(scores, top_k, top_p)
        return gumbel_sample(kept, rows.int(), temperature, rows, rows, False, False)

    return call


def apply_penalties(logits: Tensor, repetition: Tensor, **_: Any) -> Call:
    """It works in place, from counts that it keeps from one step to the next."""
    from vllm.v1.worker.gpu.sample import penalties

    (batch, vocab), rows = logits.shape, torch.arange(len(logits), device="cuda").int()
    counts, mask = rows.new_zeros(batch, vocab), rows.new_zeros(batch, -(-vocab // 32))
    places = rows, torch.zeros_like(rows), torch.zeros_like(rows)
    factors = [repetition.float()] * 3
    return lambda: penalties.apply_penalties(logits, *places, *factors, mask, counts)


def cuda_bytes_of_fused_moe(x: Tensor, down: Tensor, ids: Tensor, **_: Any) -> list[int]:
    """What vLLM's CUDA kernels move to group the tokens, for the activation, and for the sum."""
    choices, (hidden, width) = ids.numel(), down.shape[1:]
    activation, total = 3 * choices * width, (choices + len(x)) * hidden
    return [2 * ids.nbytes, activation * x.itemsize, total * x.itemsize]
