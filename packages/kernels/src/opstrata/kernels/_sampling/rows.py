# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""A row of logits, as the parts of the sampling kernel read and weigh it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from opstrata.kernels._tiles import load_columns

_LOG2_E = tl.constexpr(math.log2(math.e))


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
def rate_of(temperature):
    """log2(e) over the temperature, as two factors, since one float32 cannot hold it for all.

    Neither is 0 or infinite, so that the best logit always weighs 1, and -inf nothing.
    """
    coarse = tl.where(temperature > 1, 2.0**-40, 2.0**40)
    return coarse, tl.maximum(_LOG2_E / (temperature * coarse), 2e-38)


@triton.jit
def weigh(scores, scale):
    """Probabilities, as multiples of the best token's. `scale` has its logit, and the rate."""
    best, rate = scale
    return tl.exp2((scores - best) * rate[0] * rate[1])
