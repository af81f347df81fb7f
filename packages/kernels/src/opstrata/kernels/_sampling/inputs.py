"""Inputs, shapes and costs of sampling."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._inputs import DECODE, Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost

# The rows take these in turn: temperature, top_k, top_p and min_p.
_REQUESTS = (
    (0.7, 50, 0.9, 0.0),
    (1.0, 0, 0.95, 0.0),
    (0.0, 0, 1.0, 0.0),
    (1.5, 0, 1.0, 0.05),
    (1.0, 5, 1.0, 0.0),
    (1.0, -1, 1.0, 0.0),
    (2.0, 200, 0.6, 0.3),
)
_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


class SampleInputs(Inputs):
    def generate(self, tokens: int, vocab: int) -> dict[str, Any]:
        logits = self.normal("logits", tokens, vocab, std=3.0)
        return {"logits": logits, **self._settings(tokens)}

    def _settings(self, rows: int) -> dict[str, Tensor]:
        requests = torch.tensor(_REQUESTS, dtype=torch.float32, device=self.device)
        columns = requests[torch.arange(rows, device=self.device) % len(_REQUESTS)].T.contiguous()
        settings = {name: column.clone() for name, column in zip(_SETTINGS, columns, strict=True)}
        uniform = torch.rand(rows, generator=self.rng, dtype=torch.float32, device=self.device)
        return {**settings, "top_k": settings["top_k"].int(), "uniform": uniform}

    def cost(self, arguments: Arguments) -> Cost:
        logits = arguments["logits"]
        return Cost(nbytes(*arguments.values()) + 8 * len(logits), 6 * logits.numel())

    def make_valid(self, arguments: Arguments) -> None:
        for name, values in self._settings(len(arguments["logits"])).items():
            arguments[name].copy_(values)

    def fixed_arguments(self) -> Collection[str]:
        return ("temperature", "top_p", "min_p", "uniform")

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {"logits": [-math.inf, math.inf, math.nan]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        return {"sort + softmax + cumsum": _by_sorting}


def _by_sorting(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
) -> Tensor:
    """As an engine's own torch sampler does it, but with ties kept together."""
    vocab = logits.shape[1]
    scores = logits.float() / temperature.where(temperature > 0, 1)[:, None]
    ranked = scores.sort(descending=True).values
    least = ranked.gather(1, top_k.long().where(top_k > 0, vocab).clamp(max=vocab)[:, None] - 1)
    mass = ranked.masked_fill(ranked < least, -math.inf).softmax(-1).cumsum(-1)
    rank = (mass < top_p[:, None]).sum(-1, keepdim=True).clamp(max=vocab - 1)
    least = ranked.gather(1, rank).where(top_p[:, None] < 1, least)
    least = least.maximum(ranked[:, :1] + min_p[:, None].log())
    mass = scores.masked_fill(scores < least, -math.inf).softmax(-1).cumsum(-1)
    drawn = (mass <= uniform[:, None]).sum(-1).clamp(max=vocab - 1)
    return drawn.where(temperature > 0, logits.argmax(-1))


register_inputs(
    "sample",
    SampleInputs,
    standard=[{"tokens": 7, "vocab": 400}, {"tokens": 2, "vocab": 9001}],
    benchmark=real_shapes("vocab", tokens=DECODE),
)
