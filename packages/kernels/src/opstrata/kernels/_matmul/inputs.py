"""Inputs, shapes and costs of the fp8 product."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._checks import FLOATS
from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.kernels._matmul.torch_kernel import torch_applies, torch_scaled_mm
from opstrata.signatures import Cost, ScaleFormat, TensorFormat, quantize


class ScaledMmInputs(Inputs):
    """`dtype` is the result's. Scales follow the format signature, or else rows and columns."""

    def generate(
        self, tokens: int, hidden: int, intermediate: int, bias: bool = False
    ) -> dict[str, Any]:
        out_dtype = self.dtype if self.dtype in FLOATS else torch.bfloat16
        a, a_scale = self._quantized("a", tokens, hidden, std=1.0)
        weight, weight_scale = self._quantized(
            "b", intermediate, hidden, std=max(hidden, 1) ** -0.5
        )
        return {
            "a": a,
            "b": weight.T,
            "a_scale": a_scale,
            "b_scale": weight_scale.T,
            "bias": self.randn(intermediate, dtype=out_dtype) if bias else None,
            "out_dtype": out_dtype,
        }

    def _quantized(self, role: str, rows: int, depth: int, std: float) -> tuple[Tensor, Tensor]:
        formats: Mapping[str, TensorFormat] = self.format_signature or {}
        format_ = formats.get(role)
        if format_ is None or format_.scale is None:
            # A signature that admits scales of any shape gets the mixed case, which no other gives.
            granularity = "tensor" if role == "b" and "b_scale" in formats else "channel"
            dtype = self.fp8_of(role)
            format_ = TensorFormat(dtype, "scaled-fp8", ScaleFormat(torch.float32, granularity))
        # Rows differ in size, so that a scale taken from the wrong one shows.
        sizes = self.randn(rows, 1, dtype=torch.float32).mul_(0.5).exp_().mul_(std)
        data, scale = quantize(self.randn(rows, depth, dtype=torch.float32).mul_(sizes), format_)
        assert scale is not None  # The format is a scaled one.
        return data, scale

    def cost(self, arguments: Arguments) -> Cost:
        (rows, depth), width = arguments["a"].shape, arguments["b"].shape[1]
        read = nbytes(*(value for value in arguments.values() if isinstance(value, Tensor)))
        written = rows * width * arguments.get("out_dtype", torch.bfloat16).itemsize
        return Cost(read + written, 2 * rows * depth * width)

    def make_valid(self, arguments: Arguments) -> None:
        for scale in (arguments["a_scale"], arguments["b_scale"]):
            scale.copy_(0.1 * self.randn(*scale.shape, dtype=torch.float32).mul_(0.25).exp_())

    def fixed_arguments(self) -> Collection[str]:
        return ("a", "b", "a_scale", "b_scale")

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {}

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"out_dtype": [torch.float16, torch.float32]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        return {"torch._scaled_mm": torch_scaled_mm} if torch_applies(**arguments) else {}


register_inputs(
    "scaled_mm",
    ScaledMmInputs,
    standard=[
        {"tokens": 3, "hidden": 320, "intermediate": 144, "bias": True},
        {"tokens": 130, "hidden": 256, "intermediate": 160},
    ],
    benchmark=real_shapes("hidden", "intermediate"),
)
