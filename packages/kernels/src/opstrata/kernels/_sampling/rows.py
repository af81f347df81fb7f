# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A row of logits, as the parts of the sampling kernel read and weigh it."""

from typing import NamedTuple

import triton
import triton.language as tl

from opstrata.kernels._tiles import load_columns


class Row(NamedTuple):
    """Where a program's logits are, and its block of room for those that it collects."""

    logits: tl.tensor
    stride: tl.tensor
    scratch: tl.tensor


@triton.jit
def load_at(row, column, VOCAB: tl.constexpr):
    """With -inf for NaN and past the end."""
    scores = load_columns(row.logits, column, row.stride, column < VOCAB, -float("inf"))
    return tl.maximum(scores, -float("inf"))


@triton.jit
def load_block(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    return load_at(row, start + tl.arange(0, BLOCK), VOCAB)


@triton.jit
def weigh(scores, scale):
    """Probabilities, as multiples of the best token's."""
    best, rate = scale
    return tl.exp2((scores - best) * rate)
