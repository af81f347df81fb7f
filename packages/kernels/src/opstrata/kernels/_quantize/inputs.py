"""Inputs, shapes and costs of fp8 quantisation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class QuantizeInputs(Inputs):
    def generate(self, tokens: int, hidden: int, group_size: int | None = None) -> dict[str, Any]:
        return {"x": self.normal("x", tokens, hidden), "group_size": group_size}

    def cost(self, arguments: Arguments) -> Cost:
        x, group = arguments["x"], arguments.get("group_size")
        scales = math.prod(x.shape[:-1]) * (math.ceil(x.shape[-1] / group) if group else 1)
        return Cost(nbytes(x) + x.numel() + 4 * scales, 3 * x.numel())

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"group_size": [128, 48]}


register_inputs(
    "quantize_fp8",
    QuantizeInputs,
    standard=[{"tokens": 5, "hidden": 576}, {"tokens": 3, "hidden": 1024, "group_size": 128}],
    benchmark=[
        *real_shapes("hidden"),
        *({**shape, "group_size": 128} for shape in real_shapes("hidden", tokens=(1, 4096))),
    ],
)
