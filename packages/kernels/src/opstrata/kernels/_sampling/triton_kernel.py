# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling in one launch, with a program for each row, no sort, and as a rule three passes.

Top-k and top-p each keep the logits from some least one up.

1. The first pass finds the best logit, and the weight of all.
2. An even subset of the row shows roughly where the least logit lies. The second pass collects the
   logits around there, few enough for registers, among which it is then found exactly. Should the
   guess miss, the range of logits is halved until it holds.
3. The last pass weighs what is kept, block by block, and the id is drawn from one block.

A key is an unsigned integer in the order of the logits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, load_columns, ordered_bits, power_of_two, safe_shift
from opstrata.platforms import get_platform


class _Step(NamedTuple):
    """The most logits that a program takes at a time, and its warps."""

    block: int
    warps: int


class _Row(NamedTuple):
    """Where a program's logits are, and its block of room for those that it collects."""

    logits: tl.tensor
    stride: tl.tensor
    scratch: tl.tensor


class _Range(NamedTuple):
    """A range of keys. `scores` has the row's logits above its bottom and up to its top.

    Any number of logits may tie at the bottom, so of those only the weight is known.
    """

    scores: tl.tensor
    bottom: tl.tensor
    top: tl.tensor
    count_above: tl.tensor
    weight_above: tl.tensor
    weight_from_bottom: tl.tensor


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
_LOG2_E = tl.constexpr(math.log2(math.e))
_REACH = tl.constexpr(0.35)  # Of a block: how many logits are collected on each side of the guess.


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
    row = _Row(logits + index * strides[0], strides[1], scratch + index * BLOCK)
    temperature = tl.load(temperature + index * temperature_stride).to(tl.float32)
    top_k = tl.load(top_k + index * top_k_stride)
    top_p = tl.load(top_p + index * top_p_stride).to(tl.float32)
    min_p = tl.load(min_p + index * min_p_stride).to(tl.float32)
    uniform = tl.load(uniform + index * uniform_stride).to(tl.float32)

    # Neither 0 nor infinite, so that the best logit always weighs 1, and -inf nothing.
    rate = tl.clamp(_LOG2_E / temperature, 2e-38, 3e38)
    best, start_of_best, total = _first_pass(row, rate, VOCAB, BLOCK)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        scale = best, rate
        least = _least_kept(row, scale, total, top_k, top_p, VOCAB, BITS, BLOCK)
        limits = _logit_of(least, BITS), tl.where(min_p > 1, 1.0, min_p)
        chosen = _draw(row, scale, limits, uniform, VOCAB, BLOCK, MOST_BLOCKS)
    else:
        is_best = _load(row, start_of_best, VOCAB, BLOCK) == best
        chosen = start_of_best + tl.min(tl.where(is_best, tl.arange(0, BLOCK), BLOCK))
    tl.store(out + index, chosen)


@triton.jit
def _load_at(row, column, VOCAB: tl.constexpr):
    """With -inf for NaN and past the end."""
    scores = load_columns(row.logits, column, row.stride, column < VOCAB, -float("inf"))
    return tl.maximum(scores, -float("inf"))


@triton.jit
def _load(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    return _load_at(row, start + tl.arange(0, BLOCK), VOCAB)


@triton.jit
def _subset(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A block's worth of logits, in runs of eight that are spread evenly over the row."""
    lane = tl.arange(0, BLOCK)
    return _load_at(row, lane // 8 * (8 * tl.cdiv(VOCAB, BLOCK)) + lane % 8, VOCAB)


@triton.jit
def _keys(scores, BITS: tl.constexpr):
    return ordered_bits(scores) >> (32 - BITS)


@triton.jit
def _logit_of(key, BITS: tl.constexpr):
    """The inverse of `_keys`, since logits are quicker to compare than to turn into keys."""
    is_positive = key >> (BITS - 1) == 1
    bits = tl.where(is_positive, key ^ (1 << (BITS - 1)), ~key) << (32 - BITS)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _weights(scores, scale):
    """Probabilities, as multiples of the best token's."""
    best, rate = scale
    return tl.exp2((scores - best) * rate)


@triton.jit
def _first_pass(row, rate, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The best logit, the first block that has it, and the weight of all."""
    best, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    start_of_best = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        scores = _load(row, start, VOCAB, BLOCK)
        peak = tl.maximum(best, tl.max(scores))
        start_of_best = tl.where(peak > best, start, start_of_best)
        scale = safe_shift(peak), rate
        total = total * _weights(best, scale) + tl.sum(_weights(scores, scale))
        best = peak
    return best, start_of_best, total


@triton.jit
def _least_kept(
    row,
    scale,
    total,
    top_k,
    top_p,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The least key that top-k and top-p keep. The best token, of weight 1, is always kept."""
    BLOCKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    least, needs_top_p = _keys(tl.full((), -float("inf"), tl.float32), BITS), top_p < 1
    wanted, left_out = tl.maximum(top_p * total, 1.0), (1 - top_p) * total
    if (top_k > 0) & (top_k < VOCAB):
        count = top_k.to(tl.float32)
        guess = _around(_subset(row, VOCAB, BLOCK), count / BLOCKS, BLOCKS, BITS, BLOCK)
        near = _collect(row, scale, guess, count, False, VOCAB, BITS, BLOCK)
        least = _least_among(near, scale, count, False, BITS)
        wanted = tl.maximum(top_p * _weight_from(least, near, scale, BITS), 1.0)
        left_out = total - wanted
        if needs_top_p & (
            near.weight_above < wanted
        ):  # Unless top-k is large, the same logits hold it.
            least = tl.maximum(least, _least_among(near, scale, wanted, True, BITS))
            needs_top_p = tl.full((), False, tl.int1)
    if needs_top_p:
        # A subset says little about the few heavy tokens, and much about those that are left out.
        subset = _subset(row, VOCAB, BLOCK)
        keys, weights = _keys(subset, BITS), _weights(subset, scale)
        likely = _search(keys, weights, tl.sum(weights) - left_out / BLOCKS, BITS)
        bounds = _around(subset, tl.sum((keys >= likely).to(tl.float32)), BLOCKS, BITS, BLOCK)
        around = _collect(row, scale, bounds, wanted, True, VOCAB, BITS, BLOCK)
        least = tl.maximum(least, _least_among(around, scale, wanted, True, BITS))
    return least


@triton.jit
def _search(keys, amounts, wanted, BITS: tl.constexpr):
    """The highest key from which up the amounts come to `wanted`, or else 0."""
    found, bit = tl.zeros((), tl.uint32), tl.full((), 1 << (BITS - 1), tl.uint32)
    for _ in range(BITS):
        is_enough = tl.sum(tl.where(keys >= found + bit, amounts, 0.0)) >= wanted
        found = tl.where(is_enough, found + bit, found)
        bit = bit >> 1
    return found


@triton.jit
def _around(subset, rank, BLOCKS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """The keys that the subset has some way below and above this rank."""
    keys, ones = _keys(subset, BITS), tl.full((BLOCK,), 1.0, tl.float32)
    reach = _REACH * BLOCK / BLOCKS
    return _search(keys, ones, rank + reach, BITS), _search(keys, ones, rank - reach, BITS)


@triton.jit
def _collect(
    row,
    scale,
    guess,
    wanted,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A `_Range` in which the count or weight from the best down comes to `wanted`."""
    lowest, highest = _keys(tl.full((), -float("inf"), tl.float32), BITS), _keys(scale[0], BITS)
    bottom = tl.minimum(tl.maximum(guess[0], lowest), highest)
    top = tl.minimum(tl.maximum(guess[1], bottom), highest)
    held, is_found = tl.zeros((), tl.int32), tl.full((), False, tl.int1)
    count_above = tl.zeros((), tl.float32)
    weight_above, weight_from = count_above, count_above
    # The key that is sought lies from `lowest` to `highest`. After a miss or an overflow the upper
    # half of that is tried, so it shrinks. At a single key nothing is held, which ends the loop.
    while not is_found:
        least, most = _logit_of(bottom, BITS), _logit_of(top, BITS)
        held, counts, weights = _second_pass(row, scale, least, most, VOCAB, BLOCK)
        count_above, weight_above, weight_from = counts[0], weights[0], weights[1]
        above, from_bottom = weights if BY_WEIGHT else counts
        if (above >= wanted) & (top < highest):
            lowest = top + 1
        elif (from_bottom < wanted) & (bottom > lowest):
            highest = bottom - 1
        else:
            lowest, highest, is_found = bottom, top, held <= BLOCK
        if not is_found:
            bottom, top = highest - (highest - lowest) // 2, highest
    lane = tl.arange(0, BLOCK)
    scores = tl.load(row.scratch + lane, mask=lane < held, other=-float("inf")).to(tl.float32)
    return _Range(scores, bottom, top, count_above, weight_above, weight_from)


@triton.jit
def _second_pass(row, scale, bottom, top, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Store the logits above `bottom` and up to `top`, as far as there is room, and count them.

    Also gives the counts and the weights, each above the top and from the bottom up.
    """
    held, count_above = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    count_from, weight_above, weight_from = count_above, count_above, count_above
    tl.debug_barrier()  # What an earlier pass stored has been read.
    for start in tl.range(0, VOCAB, BLOCK, disable_licm=True):  # Hoisted addresses would spill.
        scores = _load(row, start, VOCAB, BLOCK)
        weights = _weights(scores, scale)
        count_above += tl.sum((scores > top).to(tl.float32))
        count_from += tl.sum((scores >= bottom).to(tl.float32))
        weight_above += tl.sum(tl.where(scores > top, weights, 0.0))
        weight_from += tl.sum(tl.where(scores >= bottom, weights, 0.0))
        held = _append(row.scratch, held, scores, bottom, top, BLOCK)
    tl.debug_barrier()
    return held, (count_above, count_from), (weight_above, weight_from)


@triton.jit
def _append(scratch, held, scores, bottom, top, BLOCK: tl.constexpr):
    """Each thread stores its own few logits one by one, so that none has to change threads."""
    OWN: tl.constexpr = 128 // scratch.dtype.element_ty.primitive_bitwidth
    groups = tl.reshape(scores, (BLOCK // OWN, OWN))
    counts = tl.sum(((groups > bottom) & (groups <= top)).to(tl.int32), axis=1)
    place = held + tl.cumsum(counts) - counts
    for member in tl.static_range(OWN):
        bits = tl.where(tl.arange(0, OWN) == member, groups.to(tl.int32, bitcast=True), 0)
        score = tl.sum(bits, axis=1).to(tl.float32, bitcast=True)
        is_inside = (score > bottom) & (score <= top)
        tl.store(scratch + place, score, mask=is_inside & (place < BLOCK))
        place += is_inside.to(tl.int32)
    return held + tl.sum(counts)


@triton.jit
def _least_among(near, scale, wanted, BY_WEIGHT: tl.constexpr, BITS: tl.constexpr):
    """The highest key from which up the row's count or weight comes to `wanted`."""
    keys, weights = _keys(near.scores, BITS), _weights(near.scores, scale)
    if BY_WEIGHT:
        found = _search(keys, weights, wanted - near.weight_above, BITS)
    else:
        found = _search(keys, tl.full(keys.shape, 1.0, tl.float32), wanted - near.count_above, BITS)
    return tl.minimum(tl.maximum(found, near.bottom), near.top)


@triton.jit
def _weight_from(key, near, scale, BITS: tl.constexpr):
    """That of the row from this key up, which is in the range `near`."""
    inside = tl.sum(tl.where(_keys(near.scores, BITS) >= key, _weights(near.scores, scale), 0.0))
    return tl.where(key == near.bottom, near.weight_from_bottom, near.weight_above + inside)


@triton.jit
def _kept_weights(scores, scale, limits):
    least_logit, least_weight = limits
    weights = _weights(scores, scale)
    return tl.where((scores >= least_logit) & ~(weights < least_weight), weights, 0.0)


@triton.jit
def _draw(
    row, scale, limits, uniform, VOCAB: tl.constexpr, BLOCK: tl.constexpr, MOST_BLOCKS: tl.constexpr
):
    starts, totals = tl.arange(0, MOST_BLOCKS) * BLOCK, tl.zeros((MOST_BLOCKS,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weights = _kept_weights(_load(row, start, VOCAB, BLOCK), scale, limits)
        totals = tl.where(starts == start, tl.sum(weights), totals)
    wanted = uniform * tl.sum(totals)
    chosen = _first_past(totals, 0.0, wanted) * BLOCK
    before = tl.sum(tl.where(starts < chosen, totals, 0.0))
    own = _kept_weights(_load(row, chosen, VOCAB, BLOCK), scale, limits)
    return chosen + _first_past(own, before, wanted)


@triton.jit
def _first_past(weights, before, wanted):
    """The first place at which the running sum exceeds `wanted`, or else the last with weight."""
    place = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, place, 0))
    exceeds = (weights > 0) & (before + tl.cumsum(weights) > wanted)
    return tl.min(tl.where(exceeds, place, last))
