"""Inputs, shapes and costs of the gated activations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class GatedInputs(Inputs):
    operations_per_result: int

    def generate(self, tokens: int, intermediate: int) -> dict[str, Any]:
        return {"x": self.normal("x", tokens, 2 * intermediate, std=2.0)}

    def cost(self, arguments: Arguments) -> Cost:
        x = arguments["x"]
        return Cost(3 * nbytes(x) // 2, self.operations_per_result * x.numel() // 2)


class SiluAndMulInputs(GatedInputs):
    operations_per_result = 5

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        def gated(x: Tensor) -> Tensor:
            gate, up = x.chunk(2, dim=-1)
            return functional.silu(gate) * up

        return {"F.silu * up": gated}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if fused := self.liger("swiglu", "LigerFusedGateUpSiLUMulFunction"):
            return {"liger": lambda x, **_: fused(x)}
        if apart := self.liger("swiglu", "LigerSiLUMulFunction"):
            return {"liger + copies": lambda x: apart(*x.chunk(2, dim=-1))}
        return {}


class GeluAndMulInputs(GatedInputs):
    operations_per_result = 6

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"approximate": ["tanh"]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        def gated(x: Tensor, approximate: str = "none") -> Tensor:
            gate, up = x.chunk(2, dim=-1)
            return functional.gelu(gate, approximate=approximate) * up

        return {"F.gelu * up": gated}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        apart = self.liger("geglu", "LigerGELUMulFunction")
        if apart is None or arguments.get("approximate") != "tanh":  # Liger has only that form.
            return {}
        return {"liger + copies": lambda x, **_: apart(*x.chunk(2, dim=-1))}


_STANDARD = [{"tokens": 5, "intermediate": 192}, {"tokens": 2, "intermediate": 2560}]
_REAL = real_shapes("intermediate")
register_inputs("silu_and_mul", SiluAndMulInputs, standard=_STANDARD, benchmark=_REAL)
register_inputs("gelu_and_mul", GeluAndMulInputs, standard=_STANDARD, benchmark=_REAL)
