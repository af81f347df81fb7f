# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Softmax. A row that fits in registers is read once, and a wider one twice.

The width is a run-time value here, because a row of attention scores grows with every token.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    inner_sizes,
    load_columns,
    multiprocessors,
    own_indices,
    row_offsets,
    row_shares,
    row_tile,
    safe_shift,
)
from opstrata.platforms import get_platform

# Blocks are powers of two, and 65536 float32 values are a multiprocessor's every register. One
# block and a tail of half its size still fit, if the loads are vectors.
_WIDEST, _TAIL = 32768, 16384
_SHARES = row_shares("softmax")
_MOST_SPLITS = 32


class _Step(NamedTuple):
    """How much of a wider row a program takes at a time."""

    block: int
    warps: int


_SPLIT_ROW = _Step(8192, 16)
# A large block leaves room for few programs, and so for few rows, which L2 can then hold.
_WHOLE_ROW = Table(
    "softmax.wide",
    _Step(32768, 16),
    [_Step(8192, 8)],
    b200=_Step(16384, 16),
    amd=_SPLIT_ROW,
)

# What a launch of the wide kernel does. They are run-time values, so two can share a binary.
_SCAN, _WRITE, _BOTH = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


def launch(gpu: Gpu, x: Tensor, temperature: float) -> Tensor:
    out = gpu.empty(x.shape, x.dtype)
    if not (elements := x.numel()):
        return out
    width = x.shape[-1]
    rows = elements // width
    shared = (x, out, inner_sizes(x), x.stride(), width, math.log2(math.e) / temperature)
    tail = _TAIL if width > _WIDEST and width % 16 == 0 else 0
    if width <= _WIDEST + tail:
        tile = row_tile(_SHARES, x, min(width, _WIDEST), _WIDEST)
        gpu.launch(softmax_kernel, (cdiv(rows, tile["ROWS"]),), *shared, rows, tail, **tile)
        return out
    # With rows enough to fill the GPU, one program makes both passes and can find the second
    # in L2. Fewer rows are split, and a second launch joins the statistics of the splits.
    platform = get_platform(x.device)
    whole, blocks = _WHOLE_ROW.row(platform), cdiv(width, _SPLIT_ROW.block)
    blocks_each = cdiv(blocks, min(cdiv(multiprocessors(platform), rows), _MOST_SPLITS))
    splits = cdiv(blocks, blocks_each)
    statistics = gpu.empty((rows, splits, 2), torch.float32)

    def arguments(step: _Step, each: int, phase: tl.constexpr) -> tuple[object, ...]:
        return *shared, statistics, each, phase.value, step.block, _MOST_SPLITS

    both = arguments(whole, cdiv(width, whole.block), _BOTH)
    scan, write = (arguments(_SPLIT_ROW, blocks_each, phase) for phase in (_SCAN, _WRITE))
    if splits == 1:
        gpu.launch(wide_softmax_kernel, (rows,), *both, num_warps=whole.warps)
        gpu.compile(wide_softmax_kernel, *scan, num_warps=_SPLIT_ROW.warps)
    else:
        for each in (scan, write):
            gpu.launch(wide_softmax_kernel, (rows, splits), *each, num_warps=_SPLIT_ROW.warps)
        gpu.compile(wide_softmax_kernel, *both, num_warps=whole.warps)
    return out


@triton.jit(do_not_specialize=["rows"])
def softmax_kernel(
    x,
    out,
    sizes,
    strides,
    width,
    scale,
    rows,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, column = own_indices(ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    x += row_offsets(row, sizes, strides)
    out += row * width
    mask = row < rows
    if not TAIL:
        mask = mask & (column < width)
    scores = load_columns(x, column, strides[-1], mask, -float("inf"))
    peak = tl.max(scores, axis=1, keep_dims=True)
    if TAIL:
        beyond = BLOCK + tl.arange(0, TAIL)[None, :]
        tail = load_columns(x, beyond, strides[-1], mask & (beyond < width), -float("inf"))
        peak = tl.maximum(peak, tl.max(tail, axis=1, keep_dims=True))
        tail = tl.exp2((tail - peak) * scale)
    weights = tl.exp2((scores - peak) * scale)
    total = tl.sum(weights, axis=1, keep_dims=True)
    if TAIL:
        total += tl.sum(tail, axis=1, keep_dims=True)
        tl.store(out + beyond, tail * (1.0 / total), mask=mask & (beyond < width))
    tl.store(out + column, weights * (1.0 / total), mask=mask)


@triton.jit(do_not_specialize=["blocks_each", "phase"])
def wide_softmax_kernel(
    x,
    out,
    sizes,
    strides,
    width,
    scale,
    statistics,
    blocks_each,
    phase,
    BLOCK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    x += row_offsets(row, sizes, strides)
    out += row * width
    statistics += row * splits * 2
    first = split * blocks_each
    end = tl.minimum(first + blocks_each, tl.cdiv(width, BLOCK)).to(tl.int32)
    lane = tl.arange(0, BLOCK).to(tl.int64)

    peak, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    if phase == _WRITE:
        other = tl.arange(0, MOST_SPLITS)
        peaks = tl.load(statistics + 2 * other, mask=other < splits, other=-float("inf"))
        totals = tl.load(statistics + 2 * other + 1, mask=other < splits, other=0.0)
        peak = tl.max(peaks)
        total = tl.sum(totals * tl.exp2((peaks - peak) * scale))
    else:
        for block in range(first, end):
            column = lane + tl.cast(block, tl.int64) * BLOCK
            scores = load_columns(x, column, strides[-1], column < width, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores))
            shift = safe_shift(new_peak)
            total *= tl.exp2((peak - shift) * scale)
            total += tl.sum(tl.exp2((scores - shift) * scale))
            peak = new_peak

    if phase == _SCAN:
        tl.store(statistics + 2 * split, peak)
        tl.store(statistics + 2 * split + 1, total)
    else:
        share = 1.0 / total
        # Backwards, because what was read last is the likeliest to be in L2 still. What this pass
        # touches is not needed again, and so should not push the rest out.
        for done in range(end - first):
            column = lane + tl.cast(end - 1 - done, tl.int64) * BLOCK
            inside = column < width
            scores = tl.load(x + column * strides[-1], inside, 0.0, eviction_policy="evict_first")
            weights = tl.exp2((scores.to(tl.float32) - peak) * scale)
            tl.store(out + column, weights * share, inside, eviction_policy="evict_first")
