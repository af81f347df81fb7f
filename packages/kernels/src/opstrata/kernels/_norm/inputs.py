"""Inputs, shapes and costs of the norms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class RmsNormInputs(Inputs):
    def generate(self, tokens: int, hidden: int) -> dict[str, Any]:
        return {
            "x": self.normal("x", tokens, hidden),
            "weight": self.normal("weight", hidden, mean=1.0, std=0.25),
        }

    def cost(self, arguments: Arguments) -> Cost:
        x = arguments["x"]
        return Cost(2 * nbytes(x) + nbytes(arguments["weight"]), 4 * x.numel())

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"eps": [1e-5, 0.5], "weight_offset": [1.0], "cast_before_weight": [True]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if not _torch_has_it(arguments):
            return {}

        def norm(x: Tensor, weight: Tensor, eps: float = 1e-6, **defaults: Any) -> Tensor:
            return functional.rms_norm(x, weight.shape, weight, eps)

        return {"F.rms_norm": norm}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        apply, options = self.liger("rms_norm", "LigerRMSNormFunction"), _liger_options(arguments)
        if apply is None:
            return {}
        return {"liger": lambda x, weight, **_: apply(x, weight, *options)}


class FusedAddRmsNormInputs(RmsNormInputs):
    def generate(self, tokens: int, hidden: int) -> dict[str, Any]:
        plain = super().generate(tokens, hidden)
        residual = self.normal("residual", tokens, hidden, std=2.0)
        return {"x": plain["x"], "residual": residual, "weight": plain["weight"]}

    def cost(self, arguments: Arguments) -> Cost:
        x = arguments["x"]
        return Cost(4 * nbytes(x) + nbytes(arguments["weight"]), 5 * x.numel())

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if not _torch_has_it(arguments):
            return {}

        def add_and_norm(
            x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, **defaults: Any
        ) -> tuple[Tensor, Tensor]:
            total = x + residual
            return functional.rms_norm(total, weight.shape, weight, eps), total

        return {"add + F.rms_norm": add_and_norm}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        apply = self.liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction")
        options = _liger_options(arguments)
        if apply is None:
            return {}
        return {"liger": lambda x, residual, weight, **_: apply(x, residual, weight, *options)}


def _torch_has_it(arguments: Arguments) -> bool:
    plain = not (arguments.get("weight_offset") or arguments.get("cast_before_weight"))
    return plain and arguments["x"].dtype == arguments["weight"].dtype


def _liger_options(arguments: Arguments) -> tuple[float, float, str]:
    casting = "llama" if arguments.get("cast_before_weight") else "gemma"
    return arguments.get("eps", 1e-6), arguments.get("weight_offset", 0.0), casting


_STANDARD = [{"tokens": 5, "hidden": 576}, {"tokens": 2, "hidden": 4096}]
_REAL = real_shapes("hidden")
register_inputs("rms_norm", RmsNormInputs, standard=_STANDARD, benchmark=_REAL)
register_inputs("fused_add_rms_norm", FusedAddRmsNormInputs, standard=_STANDARD, benchmark=_REAL)
