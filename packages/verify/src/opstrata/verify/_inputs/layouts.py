"""Lay a tensor's values out in memory in awkward ways, between guard bands."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opstrata.harness.tensors import bits, distinct, span, untouched_bytes
from opstrata.verify import _emulator
from opstrata.verify._assumptions import Assumptions, Premise

GUARD_BYTES = 512
INT32_RANGE = 2**31

Strides = tuple[int, ...]


def dense_strides(
    shape: Sequence[int], order: Sequence[int] | None = None, step: int = 1
) -> Strides:
    """`order` lists the dimensions from the outermost, and `step` is the innermost's stride."""
    strides = [0] * len(shape)
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def order_of(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])


def _padded(shape: Sequence[int], extra: int, last: int) -> Strides:
    return dense_strides([*(size + extra for size in shape[:-1]), shape[-1] + last])


def _far(shape: Sequence[int], reach: int = INT32_RANGE) -> Strides:
    """The last row starts past `reach` elements, while the stride itself still fits in 32 bits."""
    step = min(reach // (shape[0] - 1), 2**30) // 16 * 16 + 16
    return (max(step, math.prod(shape[1:])), *dense_strides(shape[1:]))


class _Layout(NamedTuple):
    """One way to lay a tensor out, and the least rank and number of rows that it needs."""

    least_rank: int
    least_rows: int
    strides: Callable[[Sequence[int]], Strides] | None  # None keeps the tensor's own.
    breaks: Premise  # What a kernel takes for granted, if it is wrong in this layout.


_LAYOUTS = {
    "contiguous": _Layout(1, 0, dense_strides, Premise.COLUMN_MAJOR),
    "padded": _Layout(2, 0, lambda shape: _padded(shape, 0, 16), Premise.CONTIGUOUS),
    "ragged": _Layout(2, 0, lambda shape: _padded(shape, 1, 3), Premise.CONTIGUOUS),
    "strided": _Layout(1, 0, lambda shape: dense_strides(shape, step=2), Premise.UNIT_STRIDE),
    "transposed": _Layout(
        2, 0, lambda shape: dense_strides(shape, range(len(shape))[::-1]), Premise.UNIT_STRIDE
    ),
    "unmergeable": _Layout(
        3, 0, lambda shape: dense_strides(shape, [1, 0, *range(2, len(shape))]), Premise.CONTIGUOUS
    ),
    "sliced": _Layout(3, 0, lambda shape: _padded(shape, 1, 0), Premise.CONTIGUOUS),
    "broadcast": _Layout(2, 2, lambda shape: (0, *dense_strides(shape[1:])), Premise.CONTIGUOUS),
    "far": _Layout(2, 3, _far, Premise.INT32_OFFSETS),
    "misaligned": _Layout(0, 0, None, Premise.ALIGNED),
}
LAYOUTS = tuple(_LAYOUTS)


def suits(layout: str, tensor: Tensor) -> bool:
    """Whether the layout makes sense for a tensor of this shape."""
    rules = _LAYOUTS[layout]
    if rules.strides is None:
        return True
    return (
        tensor.ndim >= rules.least_rank and tensor.numel() > 0 and len(tensor) >= rules.least_rows
    )


def is_column_major(tensor: Tensor) -> bool:
    """Whether another dimension than the last has the stride of 1, as a transposed weight's has."""
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]
    return 1 in strides and strides[-1] != 1


def premise_broken_by(layout: str, tensor: Tensor) -> Premise:
    """What a kernel assumes of this tensor, if it is right as it is given and wrong so."""
    if is_column_major(tensor) and layout != "misaligned":
        return Premise.COLUMN_MAJOR
    return _LAYOUTS[layout].breaks


def is_permitted(layout: str, path: str, tensor: Tensor, assumptions: Assumptions) -> bool:
    """Whether the tensor still meets what is assumed of it, once it is laid out so."""
    breaks = _LAYOUTS[layout].breaks
    if assumptions.hold(breaks, path):
        return False
    if breaks == Premise.ALIGNED:
        return True
    if assumptions.hold(Premise.COLUMN_MAJOR, path):
        return False
    if assumptions.hold(Premise.CONTIGUOUS, path):
        return layout == "contiguous" and not is_column_major(tensor)
    return True


def needs_packing(path: str, tensor: Tensor, assumptions: Assumptions) -> bool:
    """Whether a tensor, as it was given, has gaps that are assumed away."""
    if tensor.is_contiguous() or is_column_major(tensor):
        return False
    if assumptions.hold(Premise.CONTIGUOUS, path):
        return True
    return assumptions.hold(Premise.UNIT_STRIDE, path) and tensor.stride(-1) != 1


class Placed:
    """A tensor inside a larger buffer, whose other bytes hold `filler` and must stay so."""

    def __init__(self, tensor: Tensor, buffer: Tensor | None, filler: int) -> None:
        self.tensor = tensor
        self._buffer, self._filler = buffer, filler
        self._shape, self._strides = tensor.shape, tensor.stride()
        self._start = int(tensor.storage_offset())

    def guard_is_intact(self) -> bool:
        if self._buffer is None:
            return True
        stray, size = self._buffer != self._filler, self.tensor.element_size()
        strides = [*(stride * size for stride in self._strides), 1]
        own_bytes = stray.as_strided((*self._shape, size), strides, self._start * size)
        distinct(own_bytes, strides).zero_()
        return not bool(stray.any())

    def is_reshaped(self) -> bool:
        return (self.tensor.shape, self.tensor.stride()) != (self._shape, self._strides)


def allocate(
    like: Tensor, strides: Strides, filler: int, device: torch.device, shift: int = 0
) -> Placed:
    """Room for a tensor like this one. Each byte of it, and around it, holds `filler`."""
    size = like.element_size()
    length = (span(like.shape, strides) + shift) * size + 2 * GUARD_BYTES
    buffer = torch.full((length,), filler, dtype=torch.uint8, device=device)
    return Placed(_view(buffer, like, strides, GUARD_BYTES // size + shift), buffer, filler)


def place(values: Tensor, layout: str | None, filler: int, device: torch.device) -> Placed:
    """A copy in this layout, or with its own strides. MemoryError means that there is no room."""
    if layout == "far":
        placed = _place_far(values, device)
    else:
        make_strides = None if layout is None else _LAYOUTS[layout].strides
        strides = values.stride() if make_strides is None else make_strides(values.shape)
        # Any value would do between floats, but a stray index should not crash the process.
        filler = filler if values.is_floating_point() else 0
        placed = allocate(values, strides, filler, device, shift=1 if layout == "misaligned" else 0)
    strides = placed.tensor.stride()
    distinct(bits(placed.tensor), strides).copy_(distinct(bits(values), strides))
    return placed


def _place_far(values: Tensor, device: torch.device) -> Placed:
    """On a CPU only touched pages cost memory, so nearly any row that an index picks is far."""
    reaches = [INT32_RANGE] if _emulator.is_real_gpu(device) else [2**36, INT32_RANGE]
    for reach in reaches:
        strides = _far(values.shape, reach)
        # A 32-bit offset wraps to as much as 2^31 elements before the start, so that is mapped too.
        length = (INT32_RANGE + span(values.shape, strides)) * values.element_size()
        try:
            return Placed(_view(_untouched(length, device), values, strides, INT32_RANGE), None, 0)
        except (MemoryError, torch.OutOfMemoryError):
            continue
    raise MemoryError(f"there is no room for {length >> 30} GiB")


def _view(buffer: Tensor, like: Tensor, strides: Strides, start: int) -> Tensor:
    empty = buffer.new_empty(0, dtype=like.dtype)
    return empty.set_(buffer.untyped_storage(), start, like.shape, strides)


def _untouched(length: int, device: torch.device) -> Tensor:
    if _emulator.is_real_gpu(device):
        return torch.empty(length, dtype=torch.uint8, device=device)
    if _emulator.is_emulated_gpu(device):
        return _emulator.view_on_gpu(untouched_bytes(length), device.index)
    return untouched_bytes(length)
