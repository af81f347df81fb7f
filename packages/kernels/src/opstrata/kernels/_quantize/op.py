"""Dynamic quantisation of activations to fp8."""

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, expect, refuse_option, refuse_shape
from opstrata.kernels._inductor import register_inductor
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import FP8_GPU, dense, triton_kernel

LARGEST = 448.0
LEAST_SCALE = 1 / (LARGEST * 512)


@op("opstrata::quantize_fp8")
def quantize_fp8(x: Tensor, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """float8_e4m3fn data and float32 scales `[..., groups]`, with x close to `data * scale`.

    A group has the scale `max(amax / 448, 1 / (448 * 512))`. One that holds an infinity or NaN gets
    that as its scale. No gradient passes through.

    Args:
        x: `[..., hidden]`.
        group_size: How many elements share a scale. By default a row's. Its last group may be
            shorter.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    group, width = _checked_group(x, group_size), x.shape[-1]
    values, whole = widen(x.detach()), width // group
    data, scale = _quantize(values[..., : whole * group].unflatten(-1, (whole, group)))
    if width % group == 0:
        return data, scale
    # Not by padding and slicing, which Inductor's CPU backend compiles to a loop that stops at the
    # last whole group.
    last_data, last_scale = _quantize(values[..., None, whole * group :])
    return torch.cat([data, last_data], -1), torch.cat([scale, last_scale], -1)


def _quantize(groups: Tensor) -> tuple[Tensor, Tensor]:
    scale = (groups.abs().amax(-1, keepdim=True) / LARGEST).clamp(min=LEAST_SCALE)
    data = (groups / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return data.flatten(-2), scale.squeeze(-1)


def _checked_group(x: Tensor, group_size: int | None) -> int:
    expect("quantize_fp8", "x", x, FLOATS)
    width = x.shape[-1]
    if width == 0:
        refuse_shape("quantize_fp8", "x", x, "[..., width] with a width of at least 1")
    if group_size is not None and group_size < 1:
        refuse_option("quantize_fp8", "group_size", group_size, "positive, or None for whole rows")
    return width if group_size is None or group_size > width else group_size


@triton_kernel(quantize_fp8, dense("x"), FP8_GPU)
def _quantize_fp8_triton(gpu: Gpu, x: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    from opstrata.kernels._quantize.triton_kernel import launch

    return launch(gpu, x, _checked_group(x, group_size), LARGEST, LEAST_SCALE)


register_inductor(quantize_fp8, tokens={"x": -1})
