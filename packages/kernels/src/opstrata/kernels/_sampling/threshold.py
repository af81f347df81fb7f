# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The least logit of a row that top-k and top-p keep, found with no sort.

An even subset of the row shows roughly where it lies. A pass over the row collects the logits
around there, few enough for registers, among which it is then found exactly. Should the guess miss,
the range of logits is halved until it holds.

A key is an unsigned integer in the order of the logits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from opstrata.kernels._sampling.rows import load_at, load_block, weigh
from opstrata.kernels._tiles import ordered_bits

_REACH = tl.constexpr(0.35)  # Of a block: how many logits are collected on each side of the guess.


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


@triton.jit
def least_kept(
    row,
    scale,
    total,
    top_k,
    top_p,
    VOCAB: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The best token, of weight 1, is always kept."""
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
        # Unless top-k is large, the same logits hold top-p's least one too.
        if needs_top_p & (near.weight_above < wanted):
            least = tl.maximum(least, _least_among(near, scale, wanted, True, BITS))
            needs_top_p = tl.full((), False, tl.int1)
    if needs_top_p:
        # A subset says little about the few heavy tokens, and much about those that are left out.
        subset = _subset(row, VOCAB, BLOCK)
        keys, weights = _keys(subset, BITS), weigh(subset, scale)
        likely = _search(keys, weights, tl.sum(weights) - left_out / BLOCKS, BITS)
        bounds = _around(subset, tl.sum((keys >= likely).to(tl.float32)), BLOCKS, BITS, BLOCK)
        around = _collect(row, scale, bounds, wanted, True, VOCAB, BITS, BLOCK)
        least = tl.maximum(least, _least_among(around, scale, wanted, True, BITS))
    return _logit_of(least, BITS)


@triton.jit
def _subset(row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A block's worth of logits, in runs of eight that are spread evenly over the row."""
    lane = tl.arange(0, BLOCK)
    return load_at(row, lane // 8 * (8 * tl.cdiv(VOCAB, BLOCK)) + lane % 8, VOCAB)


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
        held, counts, weights = _collecting_pass(row, scale, least, most, VOCAB, BLOCK)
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
def _collecting_pass(row, scale, bottom, top, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Store the logits above `bottom` and up to `top`, as far as there is room, and count them.

    Also gives the counts and the weights, each above the top and from the bottom up.
    """
    held, count_above = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    count_from, weight_above, weight_from = count_above, count_above, count_above
    tl.debug_barrier()  # What an earlier pass stored has been read.
    for start in tl.range(0, VOCAB, BLOCK, disable_licm=True):  # Hoisted addresses would spill.
        scores = load_block(row, start, VOCAB, BLOCK)
        weights = weigh(scores, scale)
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
    keys, weights = _keys(near.scores, BITS), weigh(near.scores, scale)
    if BY_WEIGHT:
        found = _search(keys, weights, wanted - near.weight_above, BITS)
    else:
        found = _search(keys, tl.full(keys.shape, 1.0, tl.float32), wanted - near.count_above, BITS)
    return tl.minimum(tl.maximum(found, near.bottom), near.top)


@triton.jit
def _weight_from(key, near, scale, BITS: tl.constexpr):
    """That of the row from this key up, which is in the range `near`."""
    inside = tl.sum(tl.where(_keys(near.scores, BITS) >= key, weigh(near.scores, scale), 0.0))
    return tl.where(key == near.bottom, near.weight_from_bottom, near.weight_above + inside)
