# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""fp8 quantisation. Each row of a tile is one group; one wider than 32768 is read twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    divide,
    inner_sizes,
    load_columns,
    own_indices,
    row_offsets,
    row_shares,
    row_tile,
)

_WIDEST = 32768
_SHARES = row_shares("quantize_fp8")


def launch(
    gpu: Gpu, x: Tensor, group: int, largest: float, least_scale: float
) -> tuple[Tensor, Tensor]:
    *leading, width = x.shape
    data = gpu.empty(x.shape, torch.float8_e4m3fn)
    scale = gpu.empty((*leading, cdiv(width, group)), torch.float32)
    if groups := scale.numel():
        tile = row_tile(_SHARES, x, group, _WIDEST)
        gpu.launch(
            quantize_kernel,
            (cdiv(groups, tile["ROWS"]),),
            x,
            data,
            scale,
            groups,
            inner_sizes(x),
            x.stride(),
            largest,
            least_scale,
            width,
            group,
            **tile,
        )
    return data, scale


@triton.jit(do_not_specialize=["groups"])
def quantize_kernel(
    x,
    data,
    scales,
    groups,
    sizes,
    strides,
    LARGEST: tl.constexpr,
    LEAST_SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    PER_ROW: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = own_indices(ROWS)[:, None]
    row, first = group // PER_ROW, (group % PER_ROW) * GROUP
    x += row_offsets(row, sizes, strides) + first * strides[-1]
    data += row * WIDTH + first
    lane = tl.arange(0, BLOCK)[None, :]

    if GROUP > BLOCK:
        peaks = tl.zeros((ROWS, BLOCK), tl.int32)
        for start in range(0, GROUP, BLOCK):
            inside = (group < groups) & _in_group(start + lane, first, WIDTH, GROUP)
            piece = load_columns(x, start + lane, strides[-1], inside)
            peaks = tl.maximum(peaks, _magnitude_bits(piece))
        scale = _store_scale(scales + group, group < groups, peaks, LARGEST, LEAST_SCALE)

    for start in range(0, GROUP, BLOCK):
        mask = (group < groups) & _in_group(start + lane, first, WIDTH, GROUP)
        values = load_columns(x, start + lane, strides[-1], mask)
        if GROUP <= BLOCK:
            bits = _magnitude_bits(values)
            scale = _store_scale(scales + group, group < groups, bits, LARGEST, LEAST_SCALE)
        quotient = divide(values, scale)  # At most 448 but for rounding, so it needs no clamp.
        tl.store(data + start + lane, quotient.to(data.dtype.element_ty), mask=mask)


@triton.jit
def _in_group(column, first, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    inside = column < GROUP
    if WIDTH % GROUP != 0:
        inside = inside & (first + column < WIDTH)
    return inside


@triton.jit
def _magnitude_bits(values):
    """As integers, magnitudes keep their order and NaN is greatest; a float maximum drops NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store_scale(target, mask, bits, LARGEST: tl.constexpr, LEAST_SCALE: tl.constexpr):
    amax = tl.max(bits, axis=1, keep_dims=True).to(tl.float32, bitcast=True)
    scale = tl.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32))
    scale = tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale)
    tl.store(target, scale, mask=mask)
    return scale
