"""Gated activations: the first half of a row, activated, times the second half."""

from torch import Tensor
from torch.nn import functional

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, expect, refuse_option, refuse_shape
from opstrata.kernels._inductor import register_inductor
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::silu_and_mul")
def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(gate) * up`, as `[..., I]`. It is computed in float32 and rounded once.

    Args:
        x: `[..., 2 * I]`, holding gate and then up.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check("silu_and_mul", x)
    gate, up = _halves(x)
    return (functional.silu(gate) * up).to(x.dtype)


@op("opstrata::gelu_and_mul")
def gelu_and_mul(x: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`, as `[..., I]`. It is computed in float32 and rounded once.

    Args:
        x: `[..., 2 * I]`, holding gate and then up.
        approximate: "none" for the exact GELU, or "tanh".

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check("gelu_and_mul", x, approximate)
    gate, up = _halves(x)
    return (functional.gelu(gate, approximate=approximate) * up).to(x.dtype)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return widen(x[..., :half]), widen(x[..., half:])


def _check(name: str, x: Tensor, approximate: str = "none") -> None:
    expect(name, "x", x, FLOATS)
    if x.shape[-1] % 2:
        refuse_shape(name, "x", x, "[..., 2 * I], the gate and then the up projection")
    if approximate not in ("none", "tanh"):
        refuse_option(name, "approximate", approximate, "'none' or 'tanh'")


@triton_kernel(silu_and_mul, dense("x"))
def _silu_and_mul_triton(gpu: Gpu, x: Tensor) -> Tensor:
    from opstrata.kernels._activation.triton_kernel import launch

    _check("silu_and_mul", x)
    return launch(gpu, x, "silu")


@triton_kernel(gelu_and_mul, dense("x"))
def _gelu_and_mul_triton(gpu: Gpu, x: Tensor, approximate: str) -> Tensor:
    from opstrata.kernels._activation.triton_kernel import launch

    _check("gelu_and_mul", x, approximate)
    return launch(gpu, x, "gelu" if approximate == "none" else "gelu_tanh")


register_inductor(silu_and_mul, tokens={"x": -1})
register_inductor(gelu_and_mul, tokens={"x": -1})
