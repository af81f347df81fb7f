"""The product of two fp8 matrices with their scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from opstrata.core import Priority, op
from opstrata.kernels._checks import FLOATS, FP8, expect, refuse_option, refuse_shape
from opstrata.kernels._launching import Gpu
from opstrata.kernels._matmul.torch_kernel import torch_applies, torch_scaled_mm
from opstrata.kernels._precision import matmul
from opstrata.kernels._registration import FP8_GPU, takes_dtype, triton_kernel
from opstrata.platforms import Requirement
from opstrata.signatures import FormatSignature, ScaleFormat, TensorFormat

BLOCK = 128


@op("opstrata::scaled_mm")
def scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale) + bias`, summed in float32.

    Args:
        a: `[M, K]`, in fp8.
        b: `[K, N]`, in fp8. Kernels prefer it to be column-major.
        a_scale: float32. One element, `[M, 1]`, or `[M, ceil(K / 128)]` for 1x128 blocks.
        b_scale: float32. One element or `[1, N]`. Beside blocks of `a`, it covers 128x128 blocks:
            `[ceil(K / 128), ceil(N / 128)]`.
        bias: `[N]`.
        out_dtype: The result's.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    blockwise = _check(a, b, a_scale, b_scale, bias, out_dtype)
    left, right = a.to(a_scale.dtype), b.to(a_scale.dtype)
    if blockwise:
        # Padded to whole blocks: Inductor's CPU backend loses a partial one if the scales are cut.
        (steps, strips), (depth, width) = b_scale.shape, b.shape
        left = pad(left, (0, -depth % BLOCK)).unflatten(1, (steps, BLOCK)) * a_scale[:, :, None]
        right = pad(right, (0, -width % BLOCK, 0, -depth % BLOCK))
        right = right.reshape(steps, BLOCK, strips, BLOCK) * b_scale[:, None, :, None]
        product = matmul(left.flatten(1), right.flatten(2).flatten(0, 1))[:, :width]
    else:
        product = matmul(left, right) * a_scale.reshape(-1, 1) * b_scale.reshape(1, -1)
    return (product if bias is None else product + bias.to(product.dtype)).to(out_dtype)


def _check(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> bool:
    """Whether the scales cover blocks."""
    name = "scaled_mm"
    expect(name, "a", a, FP8, ("M", "K"))
    (rows, depth), device = a.shape, a.device
    expect(name, "b", b, FP8, (depth, "N"), device)
    width = b.shape[1]
    expect(name, "a_scale", a_scale, (torch.float32, torch.float64), a_scale.shape, device)
    expect(name, "b_scale", b_scale, (a_scale.dtype,), b_scale.shape, device)
    if bias is not None:
        expect(name, "bias", bias, FLOATS, (width,), device)
    if out_dtype not in FLOATS:
        refuse_option(name, "out_dtype", out_dtype, "bfloat16, float16, float32 or float64")

    steps, strips = -(-depth // BLOCK), -(-width // BLOCK)
    a_whole = a_scale.shape == (rows, 1) or a_scale.numel() == 1
    if a_whole and (b_scale.shape == (1, width) or b_scale.numel() == 1):
        return False
    a_blocks = a_scale.shape == (rows, steps)
    if not (a_whole or a_blocks):
        expected = f"[] (one element), [{rows}, 1] or, for 1x{BLOCK} blocks, [{rows}, {steps}]"
        refuse_shape(name, "a_scale", a_scale, expected)
    if not (a_blocks and b_scale.shape == (steps, strips)):
        fitting = [f"[] (one element) or [1, {width}]"] if a_whole else []
        fitting += [f"[{steps}, {strips}]"] if a_blocks else []
        refuse_shape(name, "b_scale", b_scale, f"{' or '.join(fitting)}, to go with this a_scale")
    return True


def _scaled(
    granularity: str,
    a: tuple[int, int] | None = None,
    b: tuple[int, int] | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> FormatSignature:
    scales = {
        "a": ScaleFormat(torch.float32, granularity, a),
        "b": ScaleFormat(torch.float32, granularity, b),
    }
    return FormatSignature(
        {role: TensorFormat(dtype, "scaled-fp8", scale) for role, scale in scales.items()}
    )


_PER_TENSOR, _PER_CHANNEL = _scaled("tensor"), _scaled("channel")
_PER_BLOCK = _scaled("block", (1, BLOCK), (BLOCK, BLOCK))
# Dtypes alone decide these two, so selection is cached and does not compare the shapes above on
# every call. The second also admits one scale for a with one for each column of b, and the reverse.
_OPERANDS = FormatSignature(dict.fromkeys(("a", "b"), TensorFormat(torch.float8_e4m3fn)))
_ANY_SCALES = FormatSignature(
    {**_OPERANDS, **dict.fromkeys(("a_scale", "b_scale"), TensorFormat(torch.float32))}
)
_FNUZ_PER_BLOCK = _scaled("block", (1, BLOCK), (BLOCK, BLOCK), torch.float8_e4m3fnuz)
_FNUZ_ANY_SCALES = FormatSignature(
    {**_ANY_SCALES, **dict.fromkeys(("a", "b"), TensorFormat(torch.float8_e4m3fnuz))}
)


@triton_kernel(
    scaled_mm,
    (_PER_CHANNEL, _PER_TENSOR, _PER_BLOCK, _ANY_SCALES, _FNUZ_PER_BLOCK, _FNUZ_ANY_SCALES),
    FP8_GPU,
    when=lambda a, b, a_scale, b_scale, bias, out_dtype: takes_dtype(a),
)
def _scaled_mm_triton(
    gpu: Gpu,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    from opstrata.kernels._matmul.triton_kernel import launch

    blockwise = _check(a, b, a_scale, b_scale, bias, out_dtype)
    return launch(gpu, a, b, a_scale, b_scale, bias, out_dtype, blockwise)


@scaled_mm.kernel(
    "torch",
    platform=Requirement("cuda", features={"fp8"}),
    formats=(_PER_CHANNEL, _PER_TENSOR, _OPERANDS),
    when=torch_applies,
    priority=Priority.PERFORMANT,
)
def _scaled_mm_torch(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    _check(a, b, a_scale, b_scale, bias, out_dtype)
    return torch_scaled_mm(a, b, a_scale, b_scale, bias, out_dtype)
