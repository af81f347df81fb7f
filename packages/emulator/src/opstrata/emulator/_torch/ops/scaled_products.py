"""`_scaled_mm`, the product of fp8 or fp4 matrices, by the rules of cuBLASLt and hipBLASLt."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opstrata.emulator._base import gpus
from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._torch.ops.rules import HALVES, formula
from opstrata.emulator._torch.ops.scales import FP4, SWIZZLED, Scaling, as_float, dequantized, fits
from opstrata.emulator._torch.runtime import runtime

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8_OF_MI300 = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)

# How the left and the right operand may be scaled. Where several fit, the first is meant.
_PAIRS = (
    (Scaling.TENSOR, Scaling.TENSOR),
    (Scaling.ROWS, Scaling.ROWS),
    (Scaling.BLOCKS_128X128, Scaling.BLOCKS_1X128),
    (Scaling.BLOCKS_1X128, Scaling.BLOCKS_128X128),
    (Scaling.BLOCKS_1X128, Scaling.BLOCKS_1X128),
    (Scaling.BLOCKS_1X32, Scaling.BLOCKS_1X32),
    (Scaling.BLOCKS_1X16, Scaling.BLOCKS_1X16),
)


@dataclass(frozen=True)
class _Operand:
    """A matrix and its scales, as scales.py has them. nvfp4 may have one more for all of it."""

    scaling: Scaling
    matrix: Tensor
    scales: Tensor
    overall_scale: Tensor | float = 1.0

    def fits(self) -> bool:
        return fits(self.scaling, self.matrix, self.scales)

    def factors(self) -> tuple[Tensor, Tensor]:
        """What is multiplied, in float32, and the scale of each of its rows' products."""
        if self.scaling in (Scaling.TENSOR, Scaling.ROWS):
            return as_float(self.matrix), self.scales.reshape(-1, 1)
        overall = torch.as_tensor(self.overall_scale, dtype=torch.float32).reshape(1, 1)
        return dequantized(self.scaling, self.matrix, self.scales), overall


@formula("_scaled_mm")
def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """The scaling is told from the scales' dtypes and layouts."""
    out_dtype = out_dtype or a.dtype
    _check_matrices(a, b, use_fast_accum)
    if scale_result is not None:
        if scale_result.numel() != 1 or scale_result.dtype != torch.float32:
            raise RuntimeError("scale_result must be a float scalar")
        if out_dtype.itemsize == 1 and scale_result.item() != 1:
            raise unsupported("_scaled_mm's scale_result, which only some releases of torch apply")
    turned = scale_b.T if scale_b.dim() == 2 else scale_b
    for of_a, of_b in _PAIRS:
        left, right = _Operand(of_a, a, scale_a), _Operand(of_b, b.T, turned)
        if left.fits() and right.fits():
            return _product(left, right, bias, out_dtype)
    raise RuntimeError(_invalid_scaling(a, b, scale_a, scale_b))


@formula("_scaled_mm_v2")
def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if list(contraction_dim) not in ([], [1, 0], [-1, -2]):
        raise unsupported(f"_scaled_mm_v2 with contraction_dim={contraction_dim}")
    try:
        _check_matrices(a, b, use_fast_accum)
    except RuntimeError as error:
        raise ValueError(*error.args) from None  # As this op's checks do.
    if recipe_b == [Scaling.ROWS]:
        scale_b = [scales.t() for scales in scale_b]
    left = _named_operand(a, scale_a, recipe_a, swizzle_a)
    right = _named_operand(b.T, scale_b, recipe_b, swizzle_b)
    if (left.scaling, right.scaling) not in _PAIRS or not left.fits() or not right.fits():
        raise ValueError(_invalid_scaling(a, b, scale_a[0], scale_b[0]))
    return _product(left, right, bias, out_dtype or a.dtype)


def _named_operand(
    matrix: Tensor, scales: list[Tensor], recipe: list[int], swizzle: list[int]
) -> _Operand:
    has_two_levels = recipe == [Scaling.BLOCKS_1X16, Scaling.TENSOR]
    if len(scales) != len(recipe) or not (len(recipe) == 1 or has_two_levels):
        raise ValueError(f"Invalid scaling configuration: {len(scales)} scales for {recipe}")
    scaling, first = Scaling(recipe[0]), scales[0]
    if scaling in SWIZZLED and swizzle[:1] != [1] and not runtime().platform.is_hip():
        raise ValueError("scales for blocks of 16 or 32 must be swizzled to SWIZZLE_32_4_4 format")
    if scaling == Scaling.BLOCKS_128X128 and first.dim() == 2:
        # Here they are transposed, and the padding is a part of their shape.
        if len(first) % 4:
            raise ValueError(f"128x128 scales must be padded to 4 rows, but have {len(first)}")
        first = first.T[:, : -(-matrix.size(1) // 128)]
    return _Operand(scaling, matrix, first, scales[1] if has_two_levels else 1.0)


def _product(left: _Operand, right: _Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    _check_architecture(left.scaling)
    _check_result(left.scaling, len(right.matrix), bias, dtype)
    (a, scale_a), (b, scale_b) = left.factors(), right.factors()
    result = (a @ b.T).mul_(scale_a).mul_(scale_b.T)
    if bias is not None:
        result += bias.flatten()
    if dtype.itemsize == 1:
        result.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return result.to(dtype)


def _fp8_dtypes() -> tuple[torch.dtype, ...]:
    platform = runtime().platform
    return _FP8_OF_MI300 if platform.is_hip() and gpus.capability(platform) == (9, 4) else _FP8


def _check_matrices(a: Tensor, b: Tensor, use_fast_accum: bool) -> None:
    platform = runtime().platform
    if gpus.capability(platform) < ((9, 4) if platform.is_hip() else (8, 9)):
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            "8.9, or ROCm MI300+"
        )
    for name, matrix in (("mat1", a), ("mat2", b)):
        if matrix.dim() != 2:
            raise RuntimeError(f"{name} must be a matrix")
        if matrix.dtype not in (*_fp8_dtypes(), FP4):
            raise RuntimeError(
                f"Expected {name} to be Float8 or Float4_x2 matrix got {matrix.dtype}. The fp8 "
                f"dtypes of {platform.name} are {_fp8_dtypes()}"
            )
    (rows, depth), (other_depth, columns) = a.shape, b.shape
    if depth != other_depth or (a.dtype == FP4) != (b.dtype == FP4):
        raise RuntimeError(
            f"mat1 and mat2 shapes cannot be multiplied ({rows}x{depth} of {a.dtype} and "
            f"{other_depth}x{columns} of {b.dtype})"
        )
    if depth % 16:
        raise RuntimeError(
            "Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: "
            f"({rows}x{depth})."
        )
    if columns % 16:
        raise RuntimeError(f"mat2 shape ({depth}x{columns}) must be divisible by 16")
    if a.dtype == b.dtype == torch.float8_e5m2 and not platform.is_hip():
        raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
    if use_fast_accum and a.dtype == FP4:
        raise RuntimeError("`use_fast_accum` is not supported for Float4_e2m1fn_x2")
    if a.numel() and b.numel():
        _check_layouts(a, b.T)


def _check_layouts(a: Tensor, turned_b: Tensor) -> None:
    """torch copies a matrix that is neither row-major nor column-major into a row-major one."""
    is_a_column_major = a.stride(0) == 1 and a.stride(1) != 1 and len(a) > 1
    if is_a_column_major or turned_b.stride(1) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )
    for matrix in (a, turned_b):
        has_aligned_rows = len(matrix) == 1 or matrix.stride(0) % 16 == 0
        if matrix.stride(1) == 1 and (matrix.data_ptr() % 16 or not has_aligned_rows):
            raise RuntimeError(
                "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED. Each row of mat1 and each column of mat2 "
                "must start at a multiple of 16 bytes"
            )


def _check_architecture(scaling: Scaling) -> None:
    platform = runtime().platform
    major, minor = gpus.capability(platform)
    if scaling in (Scaling.BLOCKS_1X128, Scaling.BLOCKS_128X128):
        if platform.is_hip() or major != 9:
            raise NotImplementedError("1x128 and 128x128 scaling is only supported on SM90")
    elif scaling == Scaling.BLOCKS_1X32 and platform.is_hip() and (major, minor) >= (9, 5):
        raise unsupported("_scaled_mm with scales for blocks of 32 on an AMD GPU")
    elif scaling in SWIZZLED and (platform.is_hip() or major < 10):
        raise NotImplementedError(f"{platform.name} has no scaling by blocks of 16 or 32")


def _check_result(scaling: Scaling, columns: int, bias: Tensor | None, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, *HALVES, *_fp8_dtypes()):
        raise RuntimeError(f"_scaled_mm cannot give {dtype} on this GPU")
    platform = runtime().platform
    is_hopper = platform.is_cuda() and gpus.capability(platform)[0] == 9
    if scaling == Scaling.ROWS and dtype not in HALVES and not (is_hopper and dtype.itemsize == 4):
        raise ValueError(
            "Only bf16 and fp16 high precision output types are supported for row-wise scaling."
        )
    if bias is None:
        return
    if bias.numel() != columns:
        raise RuntimeError(f"Bias must be size {columns} but got {bias.numel()}")
    if dtype == torch.float32:
        raise RuntimeError("Bias is not supported when out_dtype is set to Float32")
    if bias.dtype not in HALVES or (dtype in HALVES and bias.dtype != dtype):
        wanted = dtype if dtype in HALVES else "BFloat16 or Half"
        raise RuntimeError(f"Bias must be {wanted} to compute {dtype}, but got {bias.dtype}")


def _invalid_scaling(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> str:
    tensors = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    got = "; ".join(
        f"{name} is {each.dtype} of shape {list(each.shape)} and strides {list(each.stride())}"
        for name, each in tensors.items()
    )
    return (
        "Invalid scaling configuration. Scales are float32: single numbers, or contiguous [M, 1] "
        "and [1, N] for rows, or outer-dim-major for blocks of 1x128, or inner-dim-major for "
        "blocks of 128x128. Those for blocks of 32 are float8_e8m0fnu, and of 16 float8_e4m3fn, "
        f"contiguous and padded to tiles of 128 by 4. Here {got}"
    )
