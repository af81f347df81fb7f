"""Describe to the machine the memory that a launch may touch. See core/address_space.h."""

import array
import ctypes
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from opstrata.emulator._engine.binding import packed
from opstrata.emulator._lowering.dataflow import ANYWHERE, Use

_TAG_SHIFT = 48
_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)


class Allocation(NamedTuple):
    """One block of memory. `is_poisoned` says that a part may never have been written."""

    address: int
    size: int
    is_poisoned: bool = False

    def holds(self, address: int) -> bool:
        return 0 <= address - self.address < self.size


class Extent(NamedTuple):
    """The elements of one strided tensor."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool = True

    @classmethod
    def whole(cls, allocation: Allocation) -> "Extent":
        return cls(allocation.address, 1, (allocation.size,), (1,))

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return _layout(self.itemsize, self.shape, self.strides)[0]

    def encode(self, allocation: Allocation) -> list[int]:
        span, run, steps = _layout(self.itemsize, self.shape, self.strides)
        # A storage can be resized under its tensors.
        end = min(self.address + span, allocation.address + allocation.size)
        if 0 in self.shape or self.address < allocation.address:
            end = self.address
        run = min(run, end - self.address)
        return [self.address, end, run, self.is_writable, len(steps) // 2, *steps]


@functools.lru_cache(maxsize=1024)
def _layout(
    itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int, tuple[int, ...]]:
    """The bytes that a tensor spans, those of one run with no gap, and each step and its count."""
    run = span = itemsize
    steps: tuple[int, ...] = ()
    for stride, size in sorted(zip(strides, shape, strict=True)):
        step = stride * itemsize
        if size == 1 or step == 0:
            continue
        # Where dimensions interleave, all that they span counts as the tensor's.
        is_gapless = step < span or (step == span and not steps)
        span += step * (size - 1)
        if is_gapless:
            run, steps = span, ()
        else:
            steps = (step, size, *steps)
    return span, run, steps


class Spare(NamedTuple):
    """A tensor's storage, where an access outside the tensor may be to padding, and so a hazard.

    A store must find memory that nobody has written, unless `may_overwrite`.
    """

    begin: int = 0
    end: int = 0
    may_overwrite: bool = False


class View(NamedTuple):
    """A pointer that a kernel is given, and what it may reach.

    `tensor` is what it points into, for messages. `bounds` is mostly just that too.
    """

    name: str | None
    allocation: Allocation
    tensor: Extent
    bounds: tuple[Extent, ...]
    address: int = 0
    spare: Spare = Spare()


class AddressSpace:
    """The views of one launch, by the numbers that the machine knows them by.

    `allocation_at` gives what a pointer that the kernel makes from an integer may reach.
    """

    def __init__(
        self,
        arguments: Sequence[int | View],
        uses: Mapping[int, Use],
        allocation_at: Callable[[int], Allocation | None],
    ) -> None:
        self.views: list[View] = []
        self.arguments: list[int] = []
        self._allocation_at = allocation_at
        self._anywhere = uses.get(ANYWHERE)
        self._uses: dict[Allocation, Use] = {}
        unused = Use()
        for number, argument in enumerate(arguments):
            if isinstance(argument, int):
                self.arguments.append(argument)
                continue
            self.views.append(argument)
            self.arguments.append(len(self.views) << _TAG_SHIFT | argument.address)
            use, so_far = uses.get(number, unused), self._uses.get(argument.allocation)
            so_far = so_far or self._anywhere
            self._uses[argument.allocation] = use if so_far is None else so_far.merged(use)

    @property
    def has_signals(self) -> bool:
        return any(use and use.holds_signals for use in (self._anywhere, *self._uses.values()))

    @property
    def can_overflow(self) -> bool:
        """Whether the right offset into any tensor may need more than 32 bits."""
        return self.may_grow or any(each.size > 2**31 for each in self._uses)

    @property
    def may_grow(self) -> bool:
        """Whether a run may add views, for the pointers that the kernel makes from integers."""
        return self._anywhere is not None

    @functools.cached_property
    def packed(self) -> tuple[bytes, bytes]:
        """The arguments, and the list that `read_address_space` in exports.cpp reads."""
        finder = 0
        if self.may_grow:
            self._finder = _Finder(self._find)  # It must outlive the launch.
            finder = ctypes.cast(self._finder, ctypes.c_void_p).value or 0
        return packed(self.arguments), packed([finder, *self._encoded(self._uses, self.views)])

    def _find(self, address: int) -> int | None:
        """The machine asks this once for each allocation, so that the others cost nothing."""
        assert self._anywhere is not None
        holders = (view for view in self.views if view.allocation.holds(address))
        argument = next(holders, None)
        allocation = self._allocation_at(address) if argument is None else argument.allocation
        if allocation is None:
            return None
        new = [] if allocation in self._uses else [allocation]
        self._uses.setdefault(allocation, self._anywhere)
        whole = Extent.whole(allocation)
        self.views.append(View(argument.name if argument else None, allocation, whole, (whole,)))
        self._found = array.array("q", self._encoded(new, self.views[-1:]))
        return self._found.buffer_info()[0]

    def _encoded(self, allocations: Collection[Allocation], views: Sequence[View]) -> list[int]:
        encoded = [len(allocations)]
        for allocation in allocations:
            use = self._uses[allocation]
            encoded += [allocation.address, allocation.address + allocation.size, use.unit]
            encoded += [use.is_written, len(use.instructions) > 1, use.holds_signals]
            encoded.append(allocation.is_poisoned)
        numbers = {allocation: number for number, allocation in enumerate(self._uses)}
        encoded.append(len(views))
        for view in views:
            encoded += [numbers[view.allocation], *view.spare, len(view.bounds)]
            for extent in view.bounds:
                encoded += extent.encode(view.allocation)
        return encoded
