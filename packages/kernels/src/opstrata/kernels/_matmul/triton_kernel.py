# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The fp8 product on tensor cores.

Decode wants many narrow tiles, to stream the weights, and prefill wants large ones. One binary
holds both and branches on M, so that no token count ever starts a compile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._tiles import cdiv, on_device_of
from opstrata.platforms import get_platform

_STEP = tl.constexpr(128)  # along K, and the size of a scale's block
_FEW_ROWS, _FEW_COLUMNS = tl.constexpr(64), tl.constexpr(32)
_ROWS, _COLUMNS = tl.constexpr(128), tl.constexpr(128)
_BAND = tl.constexpr(8)  # tiles of rows that run together, and so share b in L2
_MOST_FOR_FEW = tl.constexpr(128)
_WARPS = 8

# Pipeline depths of the narrow and the large tile, by how much shared memory there is.
_STAGES = {("cuda", 9): (8, 4), ("cuda", 10): (8, 4), ("cuda", None): (6, 3)}
_OTHER_STAGES = (2, 2)


def launch(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    blockwise: bool,
) -> Tensor:
    rows, (depth, width) = a.shape[0], b.shape
    out = a.new_empty((rows, width), dtype=out_dtype)
    if not (rows and width):
        return out
    few = rows <= _MOST_FOR_FEW.value
    tile = (_FEW_ROWS, _FEW_COLUMNS) if few else (_ROWS, _COLUMNS)
    platform = get_platform(a.device)
    kind, major = platform.kind, platform.arch and platform.arch[0]
    stages = _STAGES.get((kind, major)) or _STAGES.get((kind, None), _OTHER_STAGES)
    with on_device_of(a):
        scaled_mm_kernel[(cdiv(rows, tile[0].value) * cdiv(width, tile[1].value),)](
            a,
            b,
            a_scale,
            b_scale,
            bias,
            out,
            rows,
            a.stride(),
            b.stride(),
            *_broadcast_strides(a_scale),
            *_broadcast_strides(b_scale),
            0 if bias is None else bias.stride(0),
            depth,
            width,
            blockwise,
            *stages,
            num_warps=_WARPS,
        )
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
    FEW_STAGES: tl.constexpr,
    STAGES: tl.constexpr,
):
    left = (a, a_strides[0], a_strides[1], a_scale, a_scale_row, a_scale_step)
    right = (b, b_strides[1], b_strides[0], b_scale, b_scale_column, b_scale_step)
    if rows <= _MOST_FOR_FEW:
        _tile(
            left,
            right,
            bias,
            bias_stride,
            out,
            rows,
            DEPTH,
            WIDTH,
            BLOCKWISE,
            _FEW_ROWS,
            _FEW_COLUMNS,
            FEW_STAGES,
        )
    else:
        _tile(
            left,
            right,
            bias,
            bias_stride,
            out,
            rows,
            DEPTH,
            WIDTH,
            BLOCKWISE,
            _ROWS,
            _COLUMNS,
            STAGES,
        )


@triton.jit
def _tile(
    left,
    right,
    bias,
    bias_stride,
    out,
    rows,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    a, a_row, a_depth, a_scale, a_scale_row, a_scale_step = left
    b, b_column, b_depth, b_scale, b_scale_column, b_scale_step = right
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
    for start in tl.range(0, DEPTH, _STEP, num_stages=STAGES):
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
            total = tl.dot(a_tile, b_tile, total, max_num_imprecise_acc=_STEP)

    if not BLOCKWISE:
        total *= tl.load(a_scale, mask=has_row, other=0.0)[:, None]
        total *= tl.load(b_scale + column * b_scale_column, mask=has_column)[None, :]
    if bias is not None:
        total += tl.load(bias + column * bias_stride, mask=has_column).to(tl.float32)[None, :]
    mask = has_row[:, None] & has_column[None, :]
    tl.store(out + row[:, None] * WIDTH + column[None, :], total, mask=mask)
