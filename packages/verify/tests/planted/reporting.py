"""What the files of reported bugs share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Reported:
    url: str
    launcher: Callable
    reference: Callable
    example: tuple


class Examples:
    """Seeded random tensors. Each file has its own, so that its examples depend on no other's."""

    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self._generator)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype)

    def cos_and_sin(self, *shape):
        angles = self.uniform(*shape) * math.tau
        return angles.cos(), angles.sin()


def are_floats(*tensors):
    return are_narrow_floats(*(tensor for tensor in tensors if tensor.dtype != torch.float64))


def are_narrow_floats(*tensors):
    return all(tensor.dtype in (torch.float16, torch.bfloat16, torch.float32) for tensor in tensors)


def are_indices(*tensors):
    return all(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)


def are_within(indices, low, high):
    return are_indices(indices) and bool(((indices >= low) & (indices.long() < high)).all())


def flat_grid(programs):
    assert programs < 2**31
    return (programs,)
