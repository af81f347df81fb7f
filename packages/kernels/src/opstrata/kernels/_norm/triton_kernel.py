# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Both norms in one kernel. A row of up to 16384 is read once, and a wider one twice."""

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    inner_sizes,
    load_columns,
    own_indices,
    row_offsets,
    row_shares,
    row_tile,
)

_WIDEST = 16384
_SHARES = row_shares("norm")


def launch(
    gpu: Gpu,
    x: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    cast_before_weight: bool,
) -> Tensor:
    """The normalised rows. Given a `residual`, the sum is written to the contiguous `total`."""
    out = gpu.empty(x.shape, x.dtype)
    if not (elements := x.numel()):
        return out
    width = x.shape[-1]
    rows, tile = elements // width, row_tile(_SHARES, x, width, _WIDEST)
    gpu.launch(
        rms_norm_kernel,
        (cdiv(rows, tile["ROWS"]),),
        x,
        residual,
        weight,
        out,
        total,
        rows,
        inner_sizes(x),
        x.stride(),
        (0,) if residual is None else residual.stride(),
        weight.stride(0),
        float(eps),
        float(weight_offset),
        cast_before_weight,
        width,
        **tile,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
    x,
    residual,
    weight,
    out,
    total,
    rows,
    sizes,
    x_strides,
    residual_strides,
    weight_stride,
    eps,
    weight_offset,
    CAST_BEFORE_WEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = own_indices(ROWS)[:, None]
    x += row_offsets(row, sizes, x_strides)
    out += row * WIDTH
    if residual is not None:
        residual += row_offsets(row, sizes, residual_strides)
        total += row * WIDTH
    lane = tl.arange(0, BLOCK)[None, :]

    if WIDTH > BLOCK:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            inside = (row < rows) & (start + lane < WIDTH)
            piece = _load_sum(x, residual, start + lane, x_strides, residual_strides, inside)
            squares += piece * piece
        sum_of_squares = tl.sum(squares, axis=1, keep_dims=True)

    for start in range(0, WIDTH, BLOCK):
        column = start + lane
        mask = (row < rows) & (column < WIDTH)
        values = _load_sum(x, residual, column, x_strides, residual_strides, mask)
        # Loaded before the reduction, whose barrier would otherwise expose this latency.
        gain = load_columns(weight, column, weight_stride, column < WIDTH) + weight_offset
        if residual is not None:
            tl.store(total + column, values, mask=mask)
        if WIDTH <= BLOCK:
            sum_of_squares = tl.sum(values * values, axis=1, keep_dims=True)
        normed = values * tl.rsqrt(sum_of_squares / WIDTH + eps)
        if CAST_BEFORE_WEIGHT:
            normed = normed.to(out.dtype.element_ty).to(tl.float32)
        tl.store(out + column, normed * gain, mask=mask)


@triton.jit
def _load_sum(x, residual, column, x_strides, residual_strides, mask):
    values = load_columns(x, column, x_strides[-1], mask)
    if residual is not None:
        values += load_columns(residual, column, residual_strides[-1], mask)
    return values
