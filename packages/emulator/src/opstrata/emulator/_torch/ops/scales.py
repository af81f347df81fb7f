"""The ways in which an fp8 or fp4 matrix is scaled, and how the GPU wants each one's scales.

A matrix here is [rows, depth], where the depth is summed over: the left operand of a product, or
the transpose of the right one. Its scales are [rows or blocks of them, blocks of the depth].
"""

import enum
import math

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scaling(enum.IntEnum):
    """With the numbers of `torch.nn.functional.ScalingType`."""

    TENSOR = 0
    ROWS = 1
    BLOCKS_1X16 = 2
    BLOCKS_1X32 = 3
    BLOCKS_1X128 = 4
    BLOCKS_128X128 = 5


# For each scaling whose scales are swizzled: their dtype, and how many elements share one.
SWIZZLED = {
    Scaling.BLOCKS_1X16: (torch.float8_e4m3fn, 16),
    Scaling.BLOCKS_1X32: (torch.float8_e8m0fnu, 32),
}


def fits(scaling: Scaling, matrix: Tensor, scales: Tensor) -> bool:
    """Whether the scales have the dtype, the shape and the strides of this scaling."""
    rows, depth = len(matrix), _depth(matrix)
    if scaling in SWIZZLED:
        dtype, block = SWIZZLED[scaling]
        if scaling == Scaling.BLOCKS_1X16 and matrix.dtype != FP4:
            return False
        count = math.prod(_padded_shape(rows, depth, block))
        is_dense = scales.is_contiguous() or scales.t().is_contiguous()
        return scales.dtype == dtype and scales.numel() == count and is_dense
    if scales.dtype != torch.float32 or matrix.dtype == FP4:
        return False
    if scaling == Scaling.TENSOR:
        return scales.numel() == 1
    if scaling == Scaling.ROWS:
        return _has_layout(scales, (rows, 1), (1, 1))
    blocks = math.ceil(depth / 128)
    if scaling == Scaling.BLOCKS_1X128:
        return _has_layout(scales, (rows, blocks), (1, rows))
    # cuBLAS pads each row of them to a multiple of 4, and some releases of torch do not ask that.
    shape = math.ceil(rows / 128), blocks
    return any(_has_layout(scales, shape, (row, 1)) for row in (blocks, _round_up(blocks, 4)))


def dequantized(scaling: Scaling, matrix: Tensor, scales: Tensor) -> Tensor:
    """In float32. The scales are by blocks."""
    values = as_float(matrix)
    rows, depth = values.shape
    block = 128
    if scaling in SWIZZLED:
        block = SWIZZLED[scaling][1]
        scales = _unswizzled(scales.float(), *_padded_shape(rows, depth, block))
    elif scaling == Scaling.BLOCKS_128X128:
        scales = scales.repeat_interleave(128, dim=0)
    return values.mul_(scales[:rows].repeat_interleave(block, dim=1)[:, :depth])


def as_float(matrix: Tensor) -> Tensor:
    """A byte of fp4 has two elements, the first in its low half."""
    if matrix.dtype != FP4:
        return matrix.float()
    packed = matrix.view(torch.uint8)
    codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _depth(matrix: Tensor) -> int:
    return matrix.size(1) * (2 if matrix.dtype == FP4 else 1)


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def _padded_shape(rows: int, depth: int, block: int) -> tuple[int, int]:
    return _round_up(rows, 128), _round_up(math.ceil(depth / block), 4)


def _has_layout(tensor: Tensor, shape: tuple[int, int], strides: tuple[int, int]) -> bool:
    if tensor.shape != shape:
        return False
    return all(shape[dim] <= 1 or tensor.stride(dim) == strides[dim] for dim in range(2))


def _unswizzled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """In memory they are tiles of 128 rows by 4, with rows 0, 32, 64, 96, 1, 33 and so on."""
    tiles = scales.as_strided([scales.numel()], [1]).view(rows // 128, columns // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)
