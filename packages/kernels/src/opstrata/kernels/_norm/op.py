"""Root-mean-square normalisation, alone and after a residual addition."""

import math

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, expect, refuse_option
from opstrata.kernels._inductor import register_inductor
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::rms_norm")
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    cast_before_weight: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * (weight + weight_offset)` over the last dimension.

    It is computed in float32 and rounded once to x's dtype.

    Args:
        x: `[..., hidden]`.
        weight: `[hidden]`, in x's dtype or float32.
        eps: Is added to the mean square.
        weight_offset: Is added to the weight. Gemma's is 1.
        cast_before_weight: Also round before the weight multiplies, as Hugging Face's Llama does.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check("rms_norm", x, None, weight, eps, weight_offset)
    return _normalize(widen(x), weight, eps, weight_offset, cast_before_weight, x.dtype)


@op("opstrata::fused_add_rms_norm")
def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    cast_before_weight: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of the unrounded float32 sum `x + residual`, and that sum in x's dtype.

    Args:
        x: `[..., hidden]`.
        residual: Likewise.
        weight: `[hidden]`, in x's dtype or float32.
        eps: Is added to the mean square.
        weight_offset: Is added to the weight. Gemma's is 1.
        cast_before_weight: Also round before the weight multiplies, as Hugging Face's Llama does.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check("fused_add_rms_norm", x, residual, weight, eps, weight_offset)
    total = widen(x) + widen(residual)
    out = _normalize(total, weight, eps, weight_offset, cast_before_weight, x.dtype)
    return out, total.to(x.dtype)


def _normalize(
    x: Tensor, weight: Tensor, eps: float, offset: float, cast_first: bool, dtype: torch.dtype
) -> Tensor:
    normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    if cast_first:
        normed = normed.to(dtype).to(x.dtype)
    weight = weight.to(x.dtype)
    return (normed * (weight + offset if offset else weight)).to(dtype)


def _check(
    name: str, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float
) -> None:
    expect(name, "x", x, FLOATS)
    if residual is not None:
        expect(name, "residual", residual, (x.dtype,), x.shape, x.device)
    expect(name, "weight", weight, (x.dtype, torch.float32), (x.shape[-1],), x.device)
    if not 0 <= eps < math.inf:
        refuse_option(name, "eps", eps, "finite and not negative")
    if not -math.inf < offset < math.inf:
        refuse_option(name, "weight_offset", offset, "finite")


@triton_kernel(rms_norm, dense("x", or_float32=["weight"]))
def _rms_norm_triton(
    gpu: Gpu, x: Tensor, weight: Tensor, eps: float, weight_offset: float, cast_before_weight: bool
) -> Tensor:
    from opstrata.kernels._norm.triton_kernel import launch

    _check("rms_norm", x, None, weight, eps, weight_offset)
    return launch(gpu, x, None, None, weight, eps, weight_offset, cast_before_weight)


@triton_kernel(fused_add_rms_norm, dense("x", "residual", or_float32=["weight"]))
def _fused_add_rms_norm_triton(
    gpu: Gpu,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    cast_before_weight: bool,
) -> tuple[Tensor, Tensor]:
    from opstrata.kernels._norm.triton_kernel import launch

    _check("fused_add_rms_norm", x, residual, weight, eps, weight_offset)
    total = gpu.empty(x.shape, x.dtype)
    return launch(gpu, x, residual, total, weight, eps, weight_offset, cast_before_weight), total


register_inductor(rms_norm, tokens={"x": -1})
register_inductor(fused_add_rms_norm, tokens={"x": -1, "residual": -1})
