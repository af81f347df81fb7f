# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Routing in one launch. A row stays in registers, and its best expert is taken `top_k` times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, load_columns, ordered_bits, own_indices, power_of_two

_TILE = 256  # logits for one warp, whose reductions need no barrier


def launch(
    gpu: Gpu,
    logits: Tensor,
    top_k: int,
    scoring: str,
    least_total: float | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """With a `least_total`, the weights are divided by their sum, or by that if it is greater."""
    tokens, experts = logits.shape
    weights, ids = (gpu.empty((tokens, top_k), dtype) for dtype in (torch.float32, torch.int32))
    if tokens:
        block = power_of_two(experts)
        rows = max(_TILE // block, 1)
        gpu.launch(
            route_kernel,
            (cdiv(tokens, rows),),
            logits,
            bias,
            weights,
            ids,
            tokens,
            logits.stride(),
            0 if bias is None else bias.stride(0),
            scoring,
            least_total,
            experts,
            top_k,
            power_of_two(top_k),
            rows,
            block,
            num_warps=max(block // _TILE, 1),
        )
    return weights, ids


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    logits,
    bias,
    weights,
    ids,
    tokens,
    strides,
    bias_stride,
    SCORING: tl.constexpr,
    LEAST_TOTAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, expert = own_indices(ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = (token < tokens) & (expert < EXPERTS)
    merit = load_columns(logits + token * strides[0], expert, strides[1], mask, -float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(merit - tl.max(merit, axis=1, keep_dims=True))
        scores *= 1.0 / tl.sum(scores, axis=1, keep_dims=True)
    else:
        scores = 1.0 / (1.0 + tl.exp(-merit))
    if bias is not None:
        merit = scores + load_columns(bias, expert, bias_stride, expert < EXPERTS)

    # As integers, NaN can be the best, and an expert that is taken can be worse than -inf.
    order = tl.where(merit == merit, ordered_bits(merit), 0xFFFFFFFF)
    order = tl.where(expert < EXPERTS, order, 0)
    rank = tl.arange(0, RANKS)[None, :]
    chosen, chosen_weights = tl.zeros((ROWS, RANKS), tl.int32), tl.zeros((ROWS, RANKS), tl.float32)
    for step in range(TOP_K):
        is_best = order == tl.max(order, axis=1, keep_dims=True)
        best = tl.min(tl.where(is_best, expert, BLOCK), axis=1, keep_dims=True)
        weight = tl.sum(tl.where(expert == best, scores, 0.0), axis=1, keep_dims=True)
        chosen = tl.where(rank == step, best, chosen)
        chosen_weights = tl.where(rank == step, weight, chosen_weights)
        order = tl.where(expert == best, 0, order)
    if LEAST_TOTAL is not None:
        total = tl.sum(chosen_weights, axis=1, keep_dims=True)
        chosen_weights /= tl.where(total < LEAST_TOTAL, LEAST_TOTAL, total)
    place, has_place = token * TOP_K + rank, (token < tokens) & (rank < TOP_K)
    tl.store(weights + place, chosen_weights, mask=has_place)
    tl.store(ids + place, chosen, mask=has_place)
