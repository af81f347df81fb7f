"""Inputs, shapes and costs of the token counts and the penalties."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._checks import INDICES
from opstrata.kernels._inputs import DECODE, Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class TokenInputs(Inputs):
    def token_ids(self, rows: int, length: int, vocab: int) -> Tensor:
        """Ids that repeat, as in text. Later rows are shorter, and padded with vocab or -1."""
        if vocab < 1:
            raise ValueError(f"{self.op_mode} needs a positive vocab, got {vocab}")
        common = (self.integers(min(vocab, 16), rows, length) - 8) % vocab  # at both ends
        ids = self.integers(vocab, rows, length).where(self.integers(2, rows, length) > 0, common)
        row = torch.arange(rows, device=self.device)[:, None]
        filled = torch.arange(length, device=self.device) < length - row * length // (2 * rows or 1)
        return ids.where(filled, torch.where(row % 2 == 1, vocab, -1))


class CountInputs(TokenInputs):
    def generate(self, tokens: int, vocab: int, length: int = 512) -> dict[str, Any]:
        dtype = self.dtype_of("tokens", self.dtype if self.dtype in INDICES else torch.int64)
        ids = self.token_ids(tokens, length, vocab).to(dtype)
        return {"tokens": ids, "vocab_size": vocab, "num_seqs": tokens}

    def cost(self, arguments: Arguments) -> Cost:
        tokens, bins = arguments["tokens"], arguments["num_seqs"] * arguments["vocab_size"]
        return Cost(
            nbytes(tokens) + bins * (torch.int64.itemsize + torch.bool.itemsize), tokens.numel()
        )

    def make_valid(self, arguments: Arguments) -> None:
        tokens = arguments["tokens"]
        tokens.copy_(self.token_ids(len(tokens), tokens.shape[1], arguments["vocab_size"]))

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"vocab_size": [], "num_seqs": []}


class PenaltyInputs(TokenInputs):
    def generate(
        self, tokens: int, vocab: int, prompt: int = 512, output: int = 128
    ) -> dict[str, Any]:
        def penalty(role: str, low: float, high: float) -> Tensor:
            values = torch.rand(tokens, generator=self.rng, device=self.device)
            return (low + (high - low) * values).to(self.dtype_of(role, torch.float32))

        return {
            "logits": self.normal("logits", tokens, vocab, std=3.0),
            "prompt_tokens": self.token_ids(tokens, prompt, vocab),
            "output_tokens": self.token_ids(tokens, output, vocab),
            "presence": penalty("presence", -1.0, 2.0),
            "frequency": penalty("frequency", -0.5, 1.0),
            "repetition": penalty("repetition", 1.1, 2.0),
        }

    def cost(self, arguments: Arguments) -> Cost:
        prompt, output = arguments["prompt_tokens"], arguments["output_tokens"]
        moved = nbytes(*arguments.values(), arguments["logits"])
        return Cost(moved, prompt.numel() + 5 * output.numel())

    def make_valid(self, arguments: Arguments) -> None:
        rows, vocab = arguments["logits"].shape
        for ids in (arguments["prompt_tokens"], arguments["output_tokens"]):
            ids.copy_(self.token_ids(rows, ids.shape[1], vocab))
        arguments["repetition"].copy_(1 + arguments["repetition"].abs())

    def fixed_arguments(self) -> Collection[str]:
        return ("presence", "frequency", "repetition")

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {"logits": [-math.inf]}


_REAL = real_shapes("vocab", tokens=DECODE)
register_inputs(
    "get_token_bin_counts_and_mask",
    CountInputs,
    standard=[
        {"tokens": 3, "vocab": 100, "length": 40},
        {"tokens": 2, "vocab": 5000, "length": 600},
    ],
    benchmark=_REAL,
)
register_inputs(
    "apply_penalties",
    PenaltyInputs,
    standard=[
        {"tokens": 3, "vocab": 100, "prompt": 30, "output": 20},
        {"tokens": 2, "vocab": 5000, "prompt": 530, "output": 1100},
    ],
    benchmark=_REAL,
)
