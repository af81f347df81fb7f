"""What one build is specialised on: everything about a call but its token count."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstrata.core import Declined


@dataclass(frozen=True)
class TensorLayout:
    """A size that is a string is a symbol, and equal strings are equal sizes.

    The strides of a tensor that is not contiguous are all free, but for a last one of 1, which
    allows vector loads.
    """

    dtype: torch.dtype
    sizes: tuple[int | str, ...]
    contiguous: bool
    unit_stride: bool


# For each parameter in order, a tensor's layout or another argument's value.
Layout = tuple[Any, ...]


def layout_of(
    arguments: Mapping[str, Any], tokens: Mapping[str, int], tables: Collection[str]
) -> Layout | Declined:
    """`tokens` and `tables` are as in `register_inductor`."""
    first, stop = next(iter(tokens.items()))
    counted = arguments[first].shape[:stop]
    parts = []
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            parts.append(value)
            continue
        if not value.is_cpu or value.layout is not torch.strided:
            return Declined(f"{name} is not a dense CPU tensor")
        if not value.numel():
            return Declined(f"{name} is empty")
        free = value.shape[: tokens.get(name, 0)]
        if name in tokens and free[: len(counted)] != counted:
            return Declined(f"{name} and {first} differ in their token counts")
        symbols = [f"{'' if i < len(counted) else name}{i}" for i in range(len(free))]
        symbols = [name] if name in tables and value.dim() else symbols
        sizes = (*symbols, *value.shape[len(symbols) :])
        contiguous = value.is_contiguous()
        parts.append(
            TensorLayout(value.dtype, sizes, contiguous, contiguous or value.stride(-1) == 1)
        )
    return tuple(parts)
