"""Inputs, shapes and costs of softmax."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opstrata.kernels._inputs import DECODE, Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class SoftmaxInputs(Inputs):
    def generate(self, tokens: int, vocab: int) -> dict[str, Any]:
        return {"x": self.normal("x", tokens, vocab, std=3.0)}

    def cost(self, arguments: Arguments) -> Cost:
        x = arguments["x"]
        return Cost(2 * nbytes(x), 6 * x.numel())

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {"x": [-math.inf]}

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"temperature": [0.1, 2.5]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if arguments.get("temperature", 1) != 1:
            return {}
        return {"torch.softmax": lambda x, **_: torch.softmax(x, dim=-1)}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        apply = self.liger("softmax", "LigerSoftmaxFunction")
        if apply is None or arguments.get("temperature", 1) != 1:
            return {}
        return {"liger": lambda x, **_: apply(x)}


register_inputs(
    "softmax",
    SoftmaxInputs,
    standard=[
        {"tokens": 5, "vocab": 400},
        {"tokens": 1, "vocab": 33008},
        {"tokens": 2, "vocab": 50257},
    ],
    benchmark=real_shapes("vocab", tokens=(*DECODE, 4096)),
)
