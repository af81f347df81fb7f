"""aten's ops for FlashAttention 2. Results are laid out as torch's meta kernels say."""

import math
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._base import gpus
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


@body("_flash_attention_forward.default")
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,  # It only shares the work out.
    **options: Any,
) -> tuple[Tensor, ...]:
    _check(query, key, value)
    if return_debug_mask or alibi_slopes is not None:
        raise unsupported("flash attention is emulated without a debug mask or ALiBi slopes")
    if block_table is not None:
        lengths = seqused_k if seqused_k is not None or cum_seq_k is None else cum_seq_k.diff()
        keys, values = (_from_pages(each, block_table, lengths) for each in (key, value))
    elif (cum_seq_q is None) != (cum_seq_k is None):
        raise RuntimeError("cum_seq_q and cum_seq_k must both be set, or both not set")
    else:
        keys, values = (split(each, cum_seq_k, seqused_k) for each in (key, value))

    seed = draw_seed(dropout_p)
    attention = _attention(dropout_p, seed, is_causal, **options)
    out = torch.zeros_like(query)
    if cum_seq_q is None:
        logsumexp = torch.zeros(len(query), query.size(2), query.size(1), dtype=torch.float32)
    else:
        logsumexp = torch.zeros(query.size(1), len(query), dtype=torch.float32)
    outs, totals = split(out, cum_seq_q), _split_logsumexp(logsumexp, cum_seq_q)
    for sequence in sequences_of(split(query, cum_seq_q), keys, values):
        totals[sequence.number].copy_(attend(attention, sequence, outs[sequence.number]))
    return out, logsumexp, *_random_state(seed), query.new_empty(0)


@body("_flash_attention_forward_no_dropout_inplace")
def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, logsumexp, *_ = _forward(*arguments, **options)
    out.copy_(result)
    return logsumexp


@body("_flash_attention_backward.default")
def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor | None,
    unused: Tensor | None,
    *,
    grad_logsumexp: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    _check(query, key, value)
    attention = _attention(dropout_p, read_seed(rng_state, dropout_p), is_causal, **options)
    if grad_logsumexp is None:
        grad_logsumexp = torch.zeros_like(logsumexp)
    operands, starts = (query, key, value), (cum_seq_q, cum_seq_k, cum_seq_k)
    grads = tuple(torch.zeros_like(each) for each in operands)
    queries, keys, values = map(split, operands, starts)
    grad_queries, grad_keys, grad_values = map(split, grads, starts)
    for arguments in zip(
        sequences_of(queries, keys, values),
        sequences_of(grad_queries, grad_keys, grad_values),
        split(grad_out, cum_seq_q),
        split(out, cum_seq_q),
        _split_logsumexp(logsumexp, cum_seq_q),
        _split_logsumexp(grad_logsumexp, cum_seq_q),
        strict=True,
    ):
        attend_backward(attention, *arguments)
    return grads


@body("_scaled_dot_product_flash_attention.default")
def _heads_first(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    query, key, value = swapped(query, key, value)
    dense = None, None, query.size(1), key.size(1)
    out, logsumexp, *rest = _forward(
        query, key, value, *dense, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), logsumexp, *dense, *rest


@body("_scaled_dot_product_flash_attention_backward.default")
def _heads_first_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    grad_out, query, key, value, out = swapped(grad_out, query, key, value, out)
    return tuple(swapped(*_backward(grad_out, query, key, value, out, *rest, scale=scale)))


def has_flash_attention() -> bool:
    platform = runtime().platform
    return platform.is_hip() or gpus.capability(platform) >= (8, 0)


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not has_flash_attention():
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if query.dtype not in HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    check_operands(query, key, value)
    size = query.size(-1)
    if size > 256 or size % 8 or value.size(-1) != size:
        raise RuntimeError(
            "FlashAttention needs one head size that is a multiple of 8 and at most 256, but the "
            f"query's is {size} and the value's is {value.size(-1)}"
        )


def _attention(
    dropout_p: float,
    seed: int,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> Attention:
    """A negative side of the window is one with no limit."""
    left, right = (
        None if side is None or side < 0 else side for side in (window_size_left, window_size_right)
    )
    right = 0 if is_causal else right
    return Attention(scale, left, right, dropout_p=dropout_p, seed=seed, empty_logsumexp=math.inf)


def _split_logsumexp(logsumexp: Tensor, starts: Tensor | None) -> list[Tensor]:
    """It is [sequences, heads, length], or [heads, tokens] when they are packed."""
    return [each[..., 0] for each in split(logsumexp.mT[..., None], starts)]


def _from_pages(pages: Tensor, block_table: Tensor, lengths: Tensor | None) -> list[Tensor]:
    """Each sequence of a cache of [pages, page size, heads, size]."""
    if lengths is None:
        raise RuntimeError("block_table requires seqused_k")
    found = []
    for numbers, length in zip(block_table, lengths.tolist(), strict=True):
        used = pages[numbers[: math.ceil(length / pages.size(1))]]
        found.append(used.flatten(0, 1)[:length].transpose(0, 1))
    return found


def _random_state(seed: int) -> tuple[Tensor, Tensor]:
    if runtime().platform.is_hip():
        return torch.tensor(seed), torch.tensor(0)
    return torch.tensor([seed, 0], dtype=torch.uint64), torch.tensor(0, dtype=torch.uint64)
