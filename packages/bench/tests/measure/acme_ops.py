"""A user's module: ops with right, wrong and unavailable kernels."""

import os

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.emulator import Unsupported
from opstrata.platforms import Requirement
from opstrata.signatures import InputGenerator, set_input_generator, set_standard_shapes


class Inputs(InputGenerator):
    def generate(self, tokens, hidden):
        if os.environ.get("ACME_STOP_AT") == f"{tokens}x{hidden}" and self.device.type != "meta":
            raise KeyboardInterrupt
        return {"x": self.randn(tokens, hidden)}

    def baselines(self, arguments):
        return {"torch.mul": lambda x, factor: torch.mul(x, factor)}

    def peers(self, arguments):
        return {"rival": lambda x, factor: x * factor}


@op("measured::scale")
def scale(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


scale.kernel("usual", priority=200)(lambda x, factor: torch.mul(x, factor))
scale.kernel("other")(lambda x, factor: factor * x)
scale.kernel("gpu", platform=Requirement("cuda"), priority=300)(lambda x, factor: x * factor)


@op("measured::buggy")
def buggy(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


buggy.kernel("off", priority=300)(lambda x, factor: x * factor + 1)
buggy.kernel("raises", priority=250)(lambda x, factor: 1 / 0)
buggy.kernel("ignores_factor", priority=200)(lambda x, factor: x * 2)
buggy.kernel("=<b>[red]$x$\x1b[2J|")(lambda x, factor: x * factor)


@op("measured::unchecked")
def unchecked(x: Tensor) -> Tensor:
    return x * 2


@unchecked.kernel("partly_emulated")
def _(x):
    if x.shape[-1] > 100:
        raise Unsupported("wide rows need a CUDA extension")
    return x * 2


for name in ("scale", "buggy", "unchecked"):
    set_input_generator("measured", name, Inputs)
    set_standard_shapes("measured", name, [{"tokens": n, "hidden": 8} for n in (1, 16)])
