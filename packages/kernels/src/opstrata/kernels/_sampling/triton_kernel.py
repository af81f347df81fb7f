# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling in one launch, with a program for each row and no sort.

Top-k and top-p each keep the logits from some least one up. That logit is found two bits at a time:
a pass over the row, which stays in L2, measures how much lies above each of three candidates.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import load_columns, ordered_bits, power_of_two

_WIDEST_BLOCK, _MOST_WARPS = 4096, 8
_PER_WARP = 256  # logits, which makes each load 128 bits wide
# How many leading bits of a float32 tell the values of each dtype apart, rounded up to be even. A
# subnormal float16 needs no more than a normal one.
_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")


def launch(gpu: Gpu, logits: Tensor, *settings: Tensor) -> Tensor:
    """`settings` are the op's other arguments."""
    rows, vocab = logits.shape
    out = gpu.empty((rows,), torch.int64)
    if rows:
        block = min(max(power_of_two(vocab), _PER_WARP), _WIDEST_BLOCK)
        gpu.launch(
            sample_kernel,
            (rows,),
            logits,
            *settings,
            out,
            logits.stride(),
            *(each.stride(0) for each in settings),
            vocab,
            _BITS[logits.dtype],
            block,
            num_warps=min(block // _PER_WARP, _MOST_WARPS),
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
):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * strides[0], strides[1]
    temperature = tl.load(temperature + index * temperature_stride).to(tl.float32)
    top_k = tl.load(top_k + index * top_k_stride)
    top_p = tl.load(top_p + index * top_p_stride).to(tl.float32)
    min_p = tl.load(min_p + index * min_p_stride).to(tl.float32)
    uniform = tl.load(uniform + index * uniform_stride).to(tl.float32)

    best, chosen = _find_best(row, VOCAB, BLOCK)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        # What decides a token's weight. It has none below the least logit or the least weight.
        least = tl.zeros((), tl.uint32)
        if (top_k > 0) & (top_k < VOCAB):
            rule = best, temperature, least, 0.0
            least = _search(row, rule, top_k.to(tl.float32), False, VOCAB, BITS, BLOCK)
        if top_p < 1:
            rule = best, temperature, least, 0.0
            wanted = top_p * _total(row, rule, VOCAB, BLOCK)
            found = _search(row, rule, wanted, True, VOCAB, BITS, BLOCK)
            least = tl.maximum(least, tl.minimum(found, ordered_bits(best)))
        kept = best, temperature, least, tl.where(min_p > 1, 1.0, min_p)
        chosen = _draw(row, kept, uniform * _total(row, kept, VOCAB, BLOCK), VOCAB, BLOCK)
    tl.store(out + index, chosen)


@triton.jit
def _load(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A block of logits, with -inf for NaN and past the end."""
    logits, stride = row
    column = start + tl.arange(0, BLOCK)
    scores = load_columns(logits, column, stride, column < VOCAB, -float("inf"))
    return tl.where(scores == scores, scores, -float("inf"))


@triton.jit
def _weights(scores, rule):
    """Probabilities as multiples of the best token's, and 0 for each token that is not kept."""
    best, temperature, least, least_weight = rule
    weights = tl.exp((scores - best) / temperature)
    is_kept = (scores > -float("inf")) & (ordered_bits(scores) >= least)
    return tl.where(is_kept & ~(weights < least_weight), weights, 0.0)


@triton.jit
def _find_best(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The greatest logit, and the first id that has it."""
    peaks, ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.arange(0, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        scores = _load(row, start, VOCAB, BLOCK)
        ids = tl.where(scores > peaks, start + tl.arange(0, BLOCK), ids)
        peaks = tl.maximum(peaks, scores)
    best = tl.max(peaks)
    return best, tl.min(tl.where(peaks == best, ids, VOCAB))


@triton.jit
def _total(row, rule, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        totals += _weights(_load(row, start, VOCAB, BLOCK), rule)
    return tl.sum(totals)


@triton.jit
def _search(
    row,
    rule,
    wanted,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The highest `ordered_bits` from which up the tokens' count or weight is at least `wanted`."""
    found, step = tl.zeros((), tl.uint32), tl.full((), 1 << 30, tl.uint32)
    for _ in range(BITS // 2):
        low = tl.zeros((BLOCK,), tl.float32)
        middle, high = low, low
        for start in range(0, VOCAB, BLOCK):
            scores = _load(row, start, VOCAB, BLOCK)
            bits = ordered_bits(scores)
            amounts = _weights(scores, rule) if BY_WEIGHT else tl.full((BLOCK,), 1.0, tl.float32)
            low += tl.where(bits >= found + step, amounts, 0.0)
            middle += tl.where(bits >= found + 2 * step, amounts, 0.0)
            high += tl.where(bits >= found + 3 * step, amounts, 0.0)
        steps = (tl.sum(low) >= wanted).to(tl.uint32) + (tl.sum(middle) >= wanted).to(tl.uint32)
        found += (steps + (tl.sum(high) >= wanted).to(tl.uint32)) * step
        step = step >> 2
    return found


@triton.jit
def _draw(row, rule, wanted, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The first id whose cumulative weight exceeds `wanted`, or else the last that has any."""
    first, start = tl.full((), VOCAB, tl.int32), tl.zeros((), tl.int32)
    before, last_ids = tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.int32)
    while (first == VOCAB) & (start < VOCAB):
        ids, weights = start + tl.arange(0, BLOCK), _weights(_load(row, start, VOCAB, BLOCK), rule)
        last_ids = tl.where(weights > 0, ids, last_ids)
        after = before + tl.sum(weights)
        if after > wanted:
            exceeds = (weights > 0) & (before + tl.cumsum(weights) > wanted)
            first = tl.min(tl.where(exceeds, ids, VOCAB))
        before, start = after, start + BLOCK
    return tl.minimum(first, tl.max(last_ids))
