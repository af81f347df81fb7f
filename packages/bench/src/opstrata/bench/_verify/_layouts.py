"""Lay a tensor's values out in memory in awkward ways, between guard bands."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opstrata.bench._verify._tensors import bits, distinct, span

GUARD_BYTES = 512
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13.

Strides = tuple[int, ...]


def _dense(shape: Sequence[int], order: Sequence[int] | None = None, step: int = 1) -> Strides:
    strides = [0] * len(shape)
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def _padded(shape: Sequence[int], extra: int, last: int) -> Strides:
    return _dense([*(size + extra for size in shape[:-1]), shape[-1] + last])


def _far(shape: Sequence[int], reach: int = 2**31) -> Strides:
    """The last row starts past `reach` elements, while the stride itself still fits in 32 bits."""
    step = min(reach // (shape[0] - 1), 2**30) // 16 * 16 + 16
    return (max(step, math.prod(shape[1:])), *_dense(shape[1:]))


# For each layout: the least rank that it suits, and the strides for a shape.
_STRIDES: dict[str, tuple[int, Callable[[Sequence[int]], Strides]]] = {
    "contiguous": (1, _dense),
    "padded": (2, lambda shape: _padded(shape, 0, 16)),
    "ragged": (2, lambda shape: _padded(shape, 1, 3)),
    "strided": (1, lambda shape: _dense(shape, step=2)),
    "transposed": (2, lambda shape: _dense(shape, range(len(shape))[::-1])),
    "unmergeable": (3, lambda shape: _dense(shape, [1, 0, *range(2, len(shape))])),
    "sliced": (3, lambda shape: _padded(shape, 1, 0)),
    "broadcast": (2, lambda shape: (0, *_dense(shape[1:]))),
    "far": (2, _far),
}
LAYOUTS = (*_STRIDES, "misaligned")


def suits(layout: str, tensor: Tensor) -> bool:
    if layout == "misaligned":
        return True
    rows = {"far": 3, "broadcast": 2}.get(layout, 0)
    return tensor.ndim >= _STRIDES[layout][0] and len(tensor) >= rows and tensor.numel() > 0


@dataclass
class Placed:
    """A tensor inside a larger buffer, whose other bytes must stay as they are."""

    tensor: Tensor
    _buffer: Tensor | None
    _filler: int

    def guard_is_intact(self) -> bool:
        if self._buffer is None:
            return True
        stray, size = self._buffer != self._filler, self.tensor.element_size()
        strides = [*(stride * size for stride in self._strides), 1]
        distinct(
            stray.as_strided((*self._shape, size), strides, self._start * size), strides
        ).zero_()
        return not bool(stray.any())

    def __post_init__(self) -> None:
        self._shape, self._strides = self.tensor.shape, self.tensor.stride()
        self._start = int(self.tensor.storage_offset())

    def is_reshaped(self) -> bool:
        return (self.tensor.shape, self.tensor.stride()) != (self._shape, self._strides)


def allocate(like: Tensor, strides: Strides, filler: int, shift: int = 0) -> Placed:
    """Room for a tensor like this one. Each byte of it, and around it, holds `filler`."""
    size = like.element_size()
    length = (span(like.shape, strides) + shift) * size + 2 * GUARD_BYTES
    buffer = torch.full((length,), filler, dtype=torch.uint8, device=like.device)
    return Placed(_view(buffer, like, strides, GUARD_BYTES // size + shift), buffer, filler)


def place(values: Tensor, layout: str | None, filler: int) -> Placed:
    """A copy in this layout, or with its own strides. MemoryError means that there is no room."""
    if layout == "far":
        placed = _place_far(values)
    else:
        strides = _STRIDES[layout][1](values.shape) if layout in _STRIDES else values.stride()
        # Any value would do between floats, but a stray index should not crash the process.
        filler = filler if values.is_floating_point() else 0
        placed = allocate(values, strides, filler, shift=int(layout == "misaligned"))
    strides = placed.tensor.stride()
    distinct(bits(placed.tensor), strides).copy_(distinct(bits(values), strides))
    return placed


def _place_far(values: Tensor) -> Placed:
    """On a CPU only touched pages cost memory, so nearly any row that an index picks is far."""
    for reach in (2**36, 2**31)[values.device.type != "cpu" :]:
        strides = _far(values.shape, reach)
        # A 32-bit offset wraps to as much as 2^31 elements before the start, so that is mapped too.
        length = (2**31 + span(values.shape, strides)) * values.element_size()
        with contextlib.suppress(OSError, AttributeError, torch.OutOfMemoryError):
            return Placed(_view(_untouched(length, values.device), values, strides, 2**31), None, 0)
    raise MemoryError(f"there is no room for {length >> 30} GiB")


def _view(buffer: Tensor, like: Tensor, strides: Strides, start: int) -> Tensor:
    return like.new_empty(0).set_(buffer.untyped_storage(), start, like.shape, strides)


def _untouched(length: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(length, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8)
