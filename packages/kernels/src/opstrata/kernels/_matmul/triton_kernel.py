# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The fp8 product on tensor cores, in one binary for decode and one for prefill.

Decode streams the weights, so it has narrow tiles that share a multiprocessor, and it splits K if
there are too few of them. Prefill has large tiles. The first call builds both, so that no token
count ever starts a compile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, multiprocessors, own_indices
from opstrata.platforms import get_platform

_STEP = tl.constexpr(128)  # along K, and the size of a scale's block
_BAND = tl.constexpr(8)  # tiles of rows that run together, and so share b in L2
_MOST_FOR_DECODE = 128  # rows
_MOST_SPLITS = 8
_SUM_BLOCK = 1024


class _Tile(NamedTuple):
    """With blockwise scales its columns lie within one block, and so are at most 128."""

    rows: int
    columns: int
    warps: int
    stages: int


_DECODE = Table(
    "scaled_mm.decode",
    _Tile(64, 32, 4, 4),
    [_Tile(64, 128, 4, 4)],
    h100=_Tile(64, 64, 4, 4),
    b200=_Tile(64, 64, 4, 6),
    amd=_Tile(64, 32, 4, 2),
)
_SQUARE, _DEEP, _ON_AMD = _Tile(128, 128, 8, 3), _Tile(128, 128, 8, 4), _Tile(128, 128, 8, 2)
# Only where the sum stays in tensor memory, with no scale inside the loop, is there room for more.
_PREFILL = {
    False: Table("scaled_mm.prefill", _SQUARE, h100=_DEEP, b200=_Tile(128, 256, 8, 4), amd=_ON_AMD),
    True: Table(
        "scaled_mm.blockwise", _SQUARE, [_Tile(64, 128, 4, 4)], h100=_DEEP, b200=_DEEP, amd=_ON_AMD
    ),
}


def launch(
    gpu: Gpu,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    blockwise: bool,
) -> Tensor:
    rows, (depth, width) = a.shape[0], b.shape
    out = gpu.empty((rows, width), out_dtype)
    if not (rows and width):
        return out
    platform = get_platform(a.device)
    decode, prefill = _DECODE.row(platform), _PREFILL[blockwise].row(platform)
    # The row count plays no part, so that a row's result does not depend on it within decode.
    wanted = cdiv(multiprocessors(platform), cdiv(width, decode.columns))
    steps = max(cdiv(depth, _STEP.value), 1)
    steps_each = cdiv(steps, min(wanted, _MOST_SPLITS))
    splits, is_decode = cdiv(steps, steps_each), rows <= _MOST_FOR_DECODE
    parts = out
    if splits > 1:
        parts = gpu.empty((splits, rows if is_decode else 0, width), torch.float32)

    strides = (a.stride(), b.stride(), *_broadcast_strides(a_scale), *_broadcast_strides(b_scale))
    bias_stride = 0 if bias is None else bias.stride(0)
    for tile, target, span in ((decode, parts, steps_each), (prefill, out, steps)):
        arguments = (a, b, a_scale, b_scale, bias, target, rows, *strides, bias_stride)
        constants = (depth, width, blockwise, span * _STEP.value, tile.rows, tile.columns)
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        if (tile is decode) == is_decode:
            grid = cdiv(rows, tile.rows) * cdiv(width, tile.columns), cdiv(steps, span)
            gpu.launch(scaled_mm_kernel, grid, *arguments, *constants, **options)
        else:
            gpu.compile(scaled_mm_kernel, *arguments, *constants, **options)
    summing = (parts, out, rows * width, splits, _SUM_BLOCK)
    if splits > 1 and is_decode:
        gpu.launch(sum_splits_kernel, (cdiv(rows * width, _SUM_BLOCK),), *summing)
    elif splits > 1:
        gpu.compile(sum_splits_kernel, *summing)
    return out


def _broadcast_strides(scale: Tensor) -> tuple[int, ...]:
    return (0, 0) if scale.numel() == 1 else scale.stride()


@triton.jit(
    do_not_specialize=["rows", "a_scale_row", "a_scale_step", "b_scale_step", "b_scale_column"],
    do_not_specialize_on_alignment=["a_scale", "b_scale"],
)
def scaled_mm_kernel(
    a,
    b,
    a_scale,
    b_scale,
    bias,
    out,
    rows,
    a_strides,
    b_strides,
    a_scale_row,
    a_scale_step,
    b_scale_step,
    b_scale_column,
    bias_stride,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One tile's sum over SPAN elements of K. Each split of K has a matrix of its own in `out`."""
    a_row, a_depth = a_strides
    b_depth, b_column = b_strides
    split = tl.program_id(1)
    PER_BAND: tl.constexpr = _BAND * ((WIDTH + COLUMNS - 1) // COLUMNS)
    band, within = tl.program_id(0) // PER_BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * _BAND, _BAND)
    row = (band * _BAND + within % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_column = (within // height).to(tl.int64) * COLUMNS
    column = first_column + tl.arange(0, COLUMNS)
    has_row, has_column = row < rows, column < WIDTH

    lane = tl.arange(0, _STEP).to(tl.int64)
    a += row[:, None] * a_row + lane[None, :] * a_depth
    b += column[None, :] * b_column + lane[:, None] * b_depth
    a_scale += row * a_scale_row
    if BLOCKWISE:
        b_scale += first_column // _STEP * b_scale_column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(split * SPAN, tl.minimum((split + 1) * SPAN, DEPTH), _STEP):
        a_mask, b_mask = has_row[:, None], has_column[None, :]
        if DEPTH // _STEP * _STEP != DEPTH:
            a_mask = a_mask & (lane[None, :] < DEPTH - start)
            b_mask = b_mask & (lane[:, None] < DEPTH - start)
        offset = tl.cast(start, tl.int64)
        a_tile = tl.load(a + offset * a_depth, mask=a_mask, other=0.0)
        b_tile = tl.load(b + offset * b_depth, mask=b_mask, other=0.0)
        if BLOCKWISE:
            scale = tl.load(a_scale + offset // _STEP * a_scale_step, mask=has_row, other=0.0)
            scale *= tl.load(b_scale + offset // _STEP * b_scale_step)
            total += tl.dot(a_tile, b_tile) * scale[:, None]
        else:
            # Hopper sums fp8 products in fewer bits than float32, so move each step's sum out.
            total += tl.dot(a_tile, b_tile)

    if not BLOCKWISE:
        total *= tl.load(a_scale, mask=has_row, other=0.0)[:, None]
        total *= tl.load(b_scale + column * b_scale_column, mask=has_column)[None, :]
    if bias is not None:
        shift = tl.load(bias + column * bias_stride, mask=has_column & (split == 0), other=0.0)
        total += shift.to(tl.float32)[None, :]
    out += (split.to(tl.int64) * rows + row[:, None]) * WIDTH + column[None, :]
    tl.store(out, total, mask=has_row[:, None] & has_column[None, :])


@triton.jit(do_not_specialize=["count"])
def sum_splits_kernel(parts, out, count, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    index = own_indices(BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * count + index, mask=index < count, other=0.0)
    tl.store(out + index, total, mask=index < count)
