"""Softmax with a temperature."""

import math

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, expect, refuse_option
from opstrata.kernels._inductor import register_inductor
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::softmax")
def softmax(x: Tensor, temperature: float = 1.0) -> Tensor:
    """`softmax(x / temperature)` over the last dimension, in float32 and rounded once.

    Args:
        x: An entry of -inf gets 0. As in torch, a row with nothing else, or with +inf or NaN, is
            all NaN.
        temperature: Must be above zero.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check(x, temperature)
    scores = widen(x) if temperature == 1 else widen(x) / temperature
    return torch.softmax(scores, dim=-1).to(x.dtype)


def _check(x: Tensor, temperature: float) -> None:
    expect("softmax", "x", x, FLOATS)
    if not 0 < temperature < math.inf:
        expected = "finite and positive (for greedy decoding, use argmax)"
        refuse_option("softmax", "temperature", temperature, expected)


@triton_kernel(softmax, dense("x"))
def _softmax_triton(gpu: Gpu, x: Tensor, temperature: float) -> Tensor:
    from opstrata.kernels._softmax.triton_kernel import launch

    _check(x, temperature)
    return launch(gpu, x, temperature)


register_inductor(softmax, tokens={"x": -1})
