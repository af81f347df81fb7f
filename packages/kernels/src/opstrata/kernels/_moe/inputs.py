"""Inputs, shapes and costs of routing and of the experts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, register_inputs
from opstrata.kernels._moe.op import MOST_EXPERTS
from opstrata.signatures import Cost


class RouteExpertsInputs(Inputs):
    def generate(self, tokens: int, experts: int, top_k: int, bias: bool = False) -> dict[str, Any]:
        arguments = {"logits": self.normal("logits", tokens, experts, std=1.5), "top_k": top_k}
        if bias:
            arguments["bias"] = self.randn(experts, dtype=torch.float32).mul_(0.1)
        return arguments

    def cost(self, arguments: Arguments) -> Cost:
        logits, top_k = arguments["logits"], arguments["top_k"]
        read = nbytes(*(value for value in arguments.values() if isinstance(value, Tensor)))
        return Cost(read + 8 * len(logits) * top_k, (4 + top_k) * logits.numel())

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {"logits": [-math.inf]}

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"scoring": ["sigmoid"], "renormalize": [False], "top_k": [1]}

    def size_limits(self) -> Mapping[str, int]:
        return {"experts": MOST_EXPERTS, "top_k": 64}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        logits = arguments["logits"]
        is_plain = (
            arguments.get("scoring", "softmax") == "softmax" and arguments.get("bias") is None
        )
        # torch.topk breaks ties as it likes, and half precision has many.
        if not is_plain or (not logits.is_meta and (logits.sort().values.diff() == 0).any()):
            return {}

        def route(
            logits: Tensor, top_k: int, renormalize: bool = True, **_: Any
        ) -> tuple[Tensor, Tensor]:
            weights, ids = logits.softmax(-1, dtype=torch.float32).topk(top_k)
            return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()

        return {"softmax + topk": route}


class FusedMoeInputs(Inputs):
    def generate(
        self, tokens: int, hidden: int, experts: int, top_k: int, expert_width: int, remote: int = 0
    ) -> dict[str, Any]:
        """Tokens choose evenly among the experts and `remote` more, whose ids are -1."""
        if not 1 <= top_k <= experts + remote:
            raise ValueError(
                f"fused_moe needs a top_k from 1 to its {experts} experts, got {top_k}"
            )
        logits, ids = self.randn(tokens, experts + remote, dtype=torch.float32).topk(top_k)
        return {
            "x": self.normal("x", tokens, hidden),
            "gate_up": self._matrices("gate_up", experts, 2 * expert_width, hidden),
            "down": self._matrices("down", experts, hidden, expert_width),
            "weights": logits.softmax(-1),
            "ids": ids.where(ids < experts, -1).int(),
        }

    def _matrices(self, role: str, experts: int, rows: int, depth: int) -> Tensor:
        """One at a time, since all of Mixtral's would take gigabytes more in float32."""
        matrices = torch.empty(experts, rows, depth, dtype=self.dtype_of(role), device=self.device)
        for matrix in () if matrices.is_meta else matrices:
            matrix.copy_(self.normal(role, rows, depth, std=max(depth, 1) ** -0.5))
        return matrices

    def cost(self, arguments: Arguments) -> Cost:
        x, gate_up, down, ids = (arguments[name] for name in ("x", "gate_up", "down", "ids"))
        pairs, used = ids.numel(), min(ids.numel(), len(down))  # A meta tensor has no values.
        if not ids.is_meta:
            here = ids[(ids >= 0) & (ids < len(down))]
            pairs, used = len(here), len(here.unique())
        moved = 2 * nbytes(x) + nbytes(arguments["weights"], ids, gate_up[:used], down[:used])
        return Cost(moved, 6 * pairs * down.shape[1] * down.shape[2])

    def make_valid(self, arguments: Arguments) -> None:
        ids, experts = arguments["ids"], len(arguments["down"])
        order = self.randn(len(ids), max(experts, ids.shape[1]), dtype=torch.float32).argsort()
        ids.copy_(order[:, : ids.shape[1]])
        arguments["weights"].copy_(self.randn(*ids.shape, dtype=torch.float32).softmax(-1))

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {}

    def size_limits(self) -> Mapping[str, int]:
        return {"experts": 130, "top_k": 16, "remote": 16, "hidden": 8192, "expert_width": 8192}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        def each_expert(
            x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
        ) -> Tensor:
            out = torch.zeros_like(x, dtype=torch.float32)
            for expert in ids.unique().tolist():
                if 0 <= expert < len(down):
                    token, rank = torch.where(ids == expert)
                    gate, up = linear(x[token], gate_up[expert]).chunk(2, dim=-1)
                    result = linear(silu(gate) * up, down[expert]).float()
                    out.index_add_(0, token, result * weights[token, rank, None])
            return out.to(x.dtype)

        return {"a loop over the experts": each_expert}


_MODELS = {
    "Qwen3-30B-A3B": {"hidden": 2048, "experts": 128, "top_k": 8, "expert_width": 768},
    "Mixtral-8x7B": {"hidden": 4096, "experts": 8, "top_k": 2, "expert_width": 14336},
}
_REAL = [{"tokens": n, **sizes} for sizes in _MODELS.values() for n in (1, 64, 512, 4096)]
register_inputs(
    "route_experts",
    RouteExpertsInputs,
    standard=[
        {"tokens": 5, "experts": 64, "top_k": 4},
        {"tokens": 3, "experts": 20, "top_k": 3, "bias": True},
    ],
    benchmark=[{key: shape[key] for key in ("tokens", "experts", "top_k")} for shape in _REAL],
)
register_inputs(
    "fused_moe",
    FusedMoeInputs,
    standard=[
        {"tokens": 5, "hidden": 96, "experts": 4, "top_k": 2, "expert_width": 48, "remote": 1},
        {"tokens": 70, "hidden": 64, "experts": 3, "top_k": 3, "expert_width": 136},
    ],
    benchmark=_REAL,
)
