"""aten's ops for memory-efficient attention and cuDNN's, the two that take a bias.

Results are laid out as torch's meta kernels say.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._torch.ops.attention.arithmetic import Attention, attend, attend_backward
from opstrata.emulator._torch.ops.attention.batches import (
    check_operands,
    draw_seed,
    read_seed,
    sequences_of,
    split,
    swapped,
)
from opstrata.emulator._torch.ops.rules import HALVES, body
from opstrata.emulator._torch.runtime import runtime

# The values of `custom_mask_type`. The third is causal from the bottom right.
_NO_MASK, _CAUSAL_FROM_TOP_LEFT = 0, 1


@body("_efficient_attention_forward.default")
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    _check(query, key, value, bias)
    if cu_seqlens_q is None or max_seqlen_q is None:
        max_seqlen_q = query.size(1)
    seed = draw_seed(dropout_p)
    attention = _attention(dropout_p, seed, custom_mask_type, scale, window_size)
    out = query.new_zeros(*query.shape[:3], value.size(3))
    outs = split(out, cu_seqlens_q)
    width = math.ceil(max_seqlen_q / 32) * 32 if compute_log_sumexp else 0
    logsumexp = torch.full((len(outs), query.size(2), width), math.inf, dtype=torch.float32)
    keys, values = (split(each, cu_seqlens_k, seqlen_k) for each in (key, value))
    bias = _expanded(bias, query, key)
    for sequence in sequences_of(split(query, cu_seqlens_q), keys, values, bias):
        totals = attend(attention, sequence, outs[sequence.number])
        if compute_log_sumexp:
            logsumexp[sequence.number, :, : totals.size(1)] = totals
    if compute_log_sumexp and runtime().platform.is_hip() and torch.__version__ >= "2.14":
        logsumexp = _unpadded(logsumexp, max_seqlen_q)
    state = torch.tensor(seed), torch.tensor(0)
    return out, logsumexp, *state, max_seqlen_q, max_seqlen_k or key.size(1)


@body("_efficient_attention_backward.default")
def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    logsumexp: Tensor,
    dropout_p: float,
    philox_seed: Tensor | None,
    philox_offset: Tensor | None,
    custom_mask_type: int,
    bias_requires_grad: bool,
    *,
    scale: float | None = None,
    num_splits_key: int | None = None,  # It only shares the work out.
    window_size: int | None = None,
    shared_storage_dqdkdv: bool = False,
) -> tuple[Any, ...]:
    seed = read_seed(philox_seed, dropout_p)
    attention = _attention(dropout_p, seed, custom_mask_type, scale, window_size)
    operands, starts = (query, key, value), (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)
    if shared_storage_dqdkdv:
        grads = query.new_zeros(*query.shape[:2], 3, *query.shape[2:]).unbind(2)
    else:
        grads = tuple(torch.zeros_like(each) for each in operands)
    full_bias, grad_bias = _expanded(bias, query, key), None
    if full_bias is not None and bias_requires_grad:
        grad_bias = _padded_zeros(full_bias)

    queries, keys, values = map(split, operands, starts)
    grad_queries, grad_keys, grad_values = map(split, grads, starts)
    for sequence, its_grads, its_grad_out, its_out, padded in zip(
        sequences_of(queries, keys, values, full_bias),
        sequences_of(grad_queries, grad_keys, grad_values, grad_bias),
        split(grad_out, cu_seqlens_q),
        split(out, cu_seqlens_q),
        logsumexp,
        strict=True,
    ):
        totals = padded[:, : sequence.query.size(1)]
        attend_backward(attention, sequence, its_grads, its_grad_out, its_out, totals)
    if bias is not None and grad_bias is not None and grad_bias.shape != bias.shape:
        grad_bias = _padded_zeros(bias).copy_(grad_bias.sum_to_size(bias.shape))
    return *grads, grad_bias


@body("_scaled_dot_product_efficient_attention.default")
def _heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    query, key, value = swapped(query, key, value)
    mask_type = _CAUSAL_FROM_TOP_LEFT if is_causal else _NO_MASK
    dense = None, None, None, None
    out, logsumexp, seed, offset, *_ = _forward(
        query, key, value, attn_bias, *dense, dropout_p, mask_type, compute_log_sumexp, scale=scale
    )
    if compute_log_sumexp and runtime().platform.is_hip():
        logsumexp = _unpadded(logsumexp, query.size(1))
    return out.transpose(1, 2), logsumexp, seed, offset


@body("_scaled_dot_product_efficient_attention_backward.default")
def _heads_first_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor | None,
    philox_offset: Tensor | None,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    query, key, value = (each.contiguous() for each in swapped(query, key, value))
    grad_out, out = swapped(grad_out, out)
    dense = None, None, query.size(1), key.size(1)
    dropout = dropout_p, philox_seed, philox_offset
    mask = _CAUSAL_FROM_TOP_LEFT if is_causal else _NO_MASK, grad_input_mask[3]
    *grads, grad_bias = _backward(
        grad_out, query, key, value, attn_bias, out, *dense, logsumexp, *dropout, *mask, scale=scale
    )
    return *swapped(*grads), grad_bias


@body("_scaled_dot_product_cudnn_attention.default")
def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if query.dtype not in HALVES:
        raise RuntimeError(f"cuDNN attention only supports float16 and bfloat16, got {query.dtype}")
    if return_debug_mask:
        raise unsupported("cuDNN's attention is emulated without a debug mask")
    if attn_bias is not None:  # cuDNN takes any alignment.
        attn_bias = _padded_zeros(attn_bias).copy_(attn_bias)
    result, logsumexp, *state = _heads_first(
        query, key, value, attn_bias, True, dropout_p, is_causal, scale=scale
    )
    if result.shape == query.shape:
        out = torch.empty_like(query)
    else:
        order = sorted(range(4), key=query.stride, reverse=True)
        out = torch.empty_permuted(result.shape, order, dtype=query.dtype)
    logsumexp = _unpadded(logsumexp, query.size(2))[..., None]
    return out.copy_(result), logsumexp, None, None, query.size(2), key.size(2), *state, None


@body("_scaled_dot_product_cudnn_attention_backward.default")
def _cudnn_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor | None,
    philox_offset: Tensor | None,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    operands = query, key, value
    saved = attn_bias, out, logsumexp.flatten(2), philox_seed, philox_offset
    wanted = [True, True, True, False]
    *grads, _ = _heads_first_backward(
        grad_out, query, key, value, *saved, dropout_p, wanted, is_causal, scale=scale
    )
    return tuple(torch.empty_like(x).copy_(grad) for x, grad in zip(operands, grads, strict=True))


def _check(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
    check_operands(query, key, value)
    alignment = 16 // query.element_size()
    if query.dtype not in (*HALVES, torch.float32):
        raise RuntimeError(f"cutlassF: no kernel found to launch for {query.dtype}!")
    if query.size(3) % alignment or value.size(3) % alignment:
        raise RuntimeError(f"cutlassF: the size of a head must be a multiple of {alignment}")
    if bias is None:
        return
    if bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if query.size(1) > 1 and bias.stride(-2) % alignment and not runtime().platform.is_hip():
        raise RuntimeError(
            f"attn_bias is not correctly aligned (strideM). attn_bias.stride(2) = "
            f"{bias.stride(-2)}, and should be a multiple of {alignment}."
        )


def _attention(
    dropout_p: float, seed: int, mask_type: int, scale: float | None, window_size: int | None
) -> Attention:
    """The window counts the query's own key."""
    left = window_size - 1 if window_size else None
    right = None if mask_type == _NO_MASK else 0
    return Attention(scale, left, right, mask_type <= _CAUSAL_FROM_TOP_LEFT, dropout_p, seed)


def _unpadded(logsumexp: Tensor, queries: int) -> Tensor:
    return logsumexp[..., :queries].clone(memory_format=torch.contiguous_format)


def _expanded(bias: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    if bias is None:
        return None
    return bias.expand(len(query), query.size(2), query.size(1), key.size(1))


def _padded_zeros(like: Tensor) -> Tensor:
    """Each row starts at a multiple of 16 elements."""
    width = like.size(-1)
    return like.new_zeros(*like.shape[:-1], math.ceil(width / 16) * 16)[..., :width]
