"""Turn a tensor's ordinary floats into hard ones."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opstrata.harness.tensors import copy_of

# No value is beyond float16's range unless its kind says so.
_LARGEST = 60_000.0
NONFINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def _columns(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device)


def _rows(x: Tensor) -> Tensor:
    return torch.arange(x[..., 0].numel(), device=x.device).view(*x.shape[:-1], 1)


def _outliers(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One in each row, of either sign, at the end, the start or somewhere between."""
    row, width = _rows(x), x.shape[-1]
    at = torch.where(row % 3 == 2, row * 7919 % width, (1 - row % 3) * (width - 1))
    return torch.where(_columns(x) == at, 24_000.0 * (1 - 2 * (row % 5 % 2)) + x, x)


def _offset(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As far from zero as leaves the values distinct in this dtype."""
    return x + {torch.bfloat16: 48.0, torch.float16: 300.0}.get(dtype, 3000.0)


# Each takes values whose root mean square is 1.
SIGNED: dict[str, Callable[[Tensor, torch.dtype], Tensor]] = {
    "zeros": lambda x, _: x * 0,
    "zero-rows": lambda x, _: x * (_rows(x) % 2),
    "constant": lambda x, _: x * 0 + 0.75,
    "small": lambda x, _: x / 32,
    "tiny": lambda x, _: x * 2.0**-12,
    "minute": lambda x, _: x * 2.0**-26,
    "moderate": lambda x, _: x * 8,
    "large": lambda x, _: x * 300,
    "huge": lambda x, _: x * 1e6,
    "positive": lambda x, _: x.abs() * 40 + 1000,
    "negative": lambda x, _: x.abs() * -40 - 200,
    "very-negative": lambda x, _: x.abs() * -3000 - 30_000,
    "outliers": _outliers,
    "shifted": lambda x, _: x + 3,
    "offset": _offset,
    "ramp": lambda x, _: x + _columns(x) * (24 / x.shape[-1]),
    "uneven-rows": lambda x, _: x * 4.0 ** (_rows(x) * 3 % 7 - 3),
    "uneven-columns": lambda x, _: x * 4.0 ** (_columns(x) // 16 * 3 % 7 - 3),
}


def _peak(x: Tensor, dtype: torch.dtype) -> Tensor:
    """2^15 in a power of two of columns, so that products and their sums are exact."""
    width = min(1 << (x.shape[-1].bit_length() - 1), 64)
    return x * 0 + (_columns(x) < width) * 2.0**15


# For scores far below any finite number that a kernel may use as minus infinity. A query at its
# peak and keys in their trough give those, and lifted values tell a mean of them from zero.
PEAK, TROUGH, LIFTED, ABYSS = "peak", "trough", "lifted", "abyss"
_FOR_SCORES: dict[str, Callable[[Tensor, torch.dtype], Tensor]] = {
    PEAK: _peak,
    TROUGH: lambda x, dtype: -_peak(x, dtype),
    LIFTED: lambda x, _: x + 16,
    ABYSS: lambda x, _: x * 0 - 2.0**34,
}
# These keep each value's sign and rough size, so they suit variances, scales and penalties.
_FACTORS = {"varied": 1.0, "lower": 1 / 16, "higher": 16.0}
PATTERNS = ("", "-prefix", "-suffix", "-row")
# NaN in each element that the reference ignores, or -1 in each such index.
STALE = "stale"
_NONFINITE_KINDS = tuple(name + pattern for name in NONFINITE for pattern in PATTERNS)
FLOAT_KINDS = (*SIGNED, *_FOR_SCORES, *_FACTORS, *_NONFINITE_KINDS, STALE)
# Inputs of these kinds round independently of one another.
ORDINARY = ("varied", "small", "uneven-rows")


def special_in(kind: str) -> str | None:
    """The key of NONFINITE that this kind puts in, if any."""
    return next((name for name in NONFINITE if kind.startswith(name)), None)


def is_positive(tensor: Tensor) -> bool:
    values = tensor.float()
    return not bool((values < 0).any()) and bool((values > 0).any())


def harden(tensor: Tensor, kind: str, seed: int) -> Tensor:
    """A copy with values of this kind. Infinities and NaN that it holds stay where they are."""
    if not tensor.numel():
        return tensor
    original = torch.atleast_1d(tensor.double())
    is_finite = original.isfinite()
    x = original.where(is_finite, 0)
    uniform = _uniform(x, seed)
    if special := special_in(kind):
        x = x.masked_fill(_where(kind.removeprefix(special), x, uniform), NONFINITE[special])
    else:
        if kind in _FACTORS:
            x = x * _FACTORS[kind] * (0.5 + uniform) if x.any() else uniform - 0.5
        else:
            rms = x.square().sum().div(is_finite.sum()).sqrt()
            make = SIGNED.get(kind) or _FOR_SCORES[kind]
            x = make(x / rms if rms > 0 else uniform * 3.4 - 1.7, tensor.dtype)
        limit = torch.finfo(tensor.dtype).max
        if kind not in ("huge", ABYSS):
            limit = min(limit, _LARGEST)
        x = x.clamp(-limit, limit) + 0.0  # The addition turns -0 into 0.
    return copy_of(x.where(is_finite, original).view(tensor.shape), like=tensor, dtype=tensor.dtype)


def refilled(tensor: Tensor, where: Tensor, seed: int, scale: float = 1.0) -> Tensor:
    """A copy with ordinary numbers at these elements."""
    values = tensor.double()
    ordinary = (_uniform(values, seed) * 3.4 - 1.7) * scale
    return copy_of(ordinary.where(where, values), like=tensor, dtype=tensor.dtype)


def _uniform(like: Tensor, seed: int) -> Tensor:
    rng = torch.Generator().manual_seed(seed)
    return torch.rand(like.shape, generator=rng, device="cpu").to(like)


def _where(pattern: str, x: Tensor, uniform: Tensor) -> Tensor:
    """Alternate rows, so that a leak into the others shows. Only "-row" fills a whole one."""
    column, width, chosen = _columns(x), x.shape[-1], _rows(x) % 2 == 0
    if pattern == "-row":
        return (_rows(x) == 0).expand(x.shape)
    if pattern == "-prefix":
        return chosen & (column < width - max(width // 16, 1))
    if pattern == "-suffix":
        return chosen & (column > width // 16)
    return chosen & ((uniform < 0.1) | (column == 0)) & (column < width - 1)
