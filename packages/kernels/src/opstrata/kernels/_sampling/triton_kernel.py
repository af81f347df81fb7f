# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling in one launch, with a program for each row, no sort, and as a rule three passes.

1. The first pass finds the best logit, and the weight of all.
2. Top-k and top-p each keep the logits from some least one up. threshold.py finds it.
3. The last pass weighs what is kept, block by block, and the id is drawn from one block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._sampling.rows import Row, load_block, rate_of, weigh
from opstrata.kernels._sampling.threshold import least_kept
from opstrata.kernels._tiles import cdiv, power_of_two, safe_shift
from opstrata.platforms import get_platform


class _Step(NamedTuple):
    """The most logits that a program takes at a time, and its warps."""

    block: int
    warps: int


_STEPS = Table(
    "sample",
    _Step(8192, 16),
    [_Step(4096, 8)],
    amd=_Step(4096, 8),
)
_PER_WARP = 256  # logits at least, which makes each load 128 bits wide
_LEAST_BLOCKS = 8  # in a row, so that one block more or less matters little
# How many leading bits of a float32 tell the values of each dtype apart.
_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")


def launch(gpu: Gpu, logits: Tensor, *settings: Tensor) -> Tensor:
    """`settings` are the op's other arguments."""
    rows, vocab = logits.shape
    out = gpu.empty((rows,), torch.int64)
    if rows:
        step = _STEPS.row(get_platform(logits.device))
        block = min(max(power_of_two(vocab) // _LEAST_BLOCKS, _PER_WARP), step.block)
        gpu.launch(
            sample_kernel,
            (rows,),
            logits,
            *settings,
            gpu.empty((rows, block), logits.dtype),
            out,
            logits.stride(),
            *(each.stride(0) for each in settings),
            vocab,
            _BITS[logits.dtype],
            block,
            power_of_two(cdiv(vocab, block)),
            num_warps=min(block // _PER_WARP, step.warps),
        )
    return out


@triton.jit(do_not_specialize=[*_SETTINGS, *(f"{name}_stride" for name in _SETTINGS)])
def sample_kernel(
    logits,
    temperature,
    top_k,
    top_p,
    min_p,
    uniform,
    scratch,
    out,
    strides,
    temperature_stride,
    top_k_stride,
    top_p_stride,
    min_p_stride,
    uniform_stride,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_BLOCKS: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = Row(logits + index * strides[0], strides[1], scratch + index * BLOCK)
    temperature = tl.load(temperature + index * temperature_stride).to(tl.float32)
    top_k = tl.load(top_k + index * top_k_stride)
    top_p = tl.load(top_p + index * top_p_stride).to(tl.float32)
    min_p = tl.load(min_p + index * min_p_stride).to(tl.float32)
    uniform = tl.load(uniform + index * uniform_stride).to(tl.float32)

    rate = rate_of(temperature)
    best, start_of_best, total = _first_pass(row, rate, VOCAB, BLOCK)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        scale = best, rate
        least = least_kept(row, scale, total, top_k, top_p, VOCAB, BITS, BLOCK)
        limits = least, tl.where(min_p > 1, 1.0, min_p)
        chosen = _draw(row, scale, limits, uniform, VOCAB, BLOCK, MOST_BLOCKS)
    else:
        is_best = load_block(row, start_of_best, VOCAB, BLOCK) == best
        chosen = start_of_best + tl.min(tl.where(is_best, tl.arange(0, BLOCK), BLOCK))
    tl.store(out + index, chosen)


@triton.jit
def _first_pass(row, rate, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The best logit, the first block that has it, and the weight of all."""
    best, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    start_of_best = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        scores = load_block(row, start, VOCAB, BLOCK)
        peak = tl.maximum(best, tl.max(scores))
        start_of_best = tl.where(peak > best, start, start_of_best)
        scale = safe_shift(peak), rate
        total = total * weigh(best, scale) + tl.sum(weigh(scores, scale))
        best = peak
    return best, start_of_best, total


@triton.jit
def _kept_weights(scores, scale, limits):
    least_logit, least_weight = limits
    weights = weigh(scores, scale)
    return tl.where((scores >= least_logit) & ~(weights < least_weight), weights, 0.0)


@triton.jit
def _draw(
    row, scale, limits, uniform, VOCAB: tl.constexpr, BLOCK: tl.constexpr, MOST_BLOCKS: tl.constexpr
):
    starts, totals = tl.arange(0, MOST_BLOCKS) * BLOCK, tl.zeros((MOST_BLOCKS,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weights = _kept_weights(load_block(row, start, VOCAB, BLOCK), scale, limits)
        totals = tl.where(starts == start, tl.sum(weights), totals)
    wanted = uniform * tl.sum(totals)
    chosen = _first_past(totals, 0.0, wanted) * BLOCK
    before = tl.sum(tl.where(starts < chosen, totals, 0.0))
    own = _kept_weights(load_block(row, chosen, VOCAB, BLOCK), scale, limits)
    return chosen + _first_past(own, before, wanted)


@triton.jit
def _first_past(weights, before, wanted):
    """The first place at which the running sum exceeds `wanted`, or else the last with weight."""
    place = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, place, 0))
    exceeds = (weights > 0) & (before + tl.cumsum(weights) > wanted)
    return tl.min(tl.where(exceeds, place, last))
