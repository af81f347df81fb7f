"""Describe to the machine the memory that a launch may touch. See core/address_space.h."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opstrata.emulator._lowering.dataflow import ANYWHERE, Use

_TAG_SHIFT = 48


@dataclass(frozen=True)
class Allocation:
    """The bytes of one storage. `is_poisoned` says that it came from `torch.empty`."""

    address: int
    size: int
    is_poisoned: bool = False


@dataclass(frozen=True)
class Extent:
    """The elements of one strided tensor."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool = True

    @classmethod
    def whole(cls, allocation: Allocation) -> "Extent":
        return cls(allocation.address, 1, (allocation.size,), (1,))

    def encode(self, allocation: Allocation) -> list[int]:
        run = span = self.itemsize
        steps: list[tuple[int, int]] = []
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            step = stride * self.itemsize
            if size == 1 or step == 0:
                continue
            # Where dimensions interleave, all that they span counts as the tensor's.
            is_gapless = step < span or (step == span and not steps)
            span += step * (size - 1)
            if is_gapless:
                run, steps = span, []
            else:
                steps.insert(0, (step, size))
        # A storage can be resized under its tensors.
        end = min(self.address + span, allocation.address + allocation.size)
        if 0 in self.shape or self.address < allocation.address:
            end = self.address
        numbers = [number for step in steps for number in step]
        return [
            self.address,
            end,
            min(run, end - self.address),
            self.is_writable,
            len(steps),
            *numbers,
        ]


@dataclass(frozen=True)
class View:
    """A pointer that a kernel is given, and what it may reach.

    `tensor` is what it points into, for messages. `bounds` is mostly just that too.
    """

    name: str | None
    allocation: Allocation
    tensor: Extent
    bounds: tuple[Extent, ...]
    address: int = 0


class AddressSpace:
    """The views of one launch, by the numbers that the machine knows them by.

    `others` are all the allocations that a pointer made from an integer may reach.
    """

    def __init__(
        self, arguments: Sequence[int | View], uses: Mapping[int, Use], others: Sequence[Allocation]
    ) -> None:
        self.views: list[View] = []
        self.arguments: list[int] = []
        anywhere = uses.get(ANYWHERE, Use())
        self._uses: dict[Allocation, Use] = {}
        for number, argument in enumerate(arguments):
            if isinstance(argument, int):
                self.arguments.append(argument)
                continue
            self.views.append(argument)
            tagged = len(self.views) << _TAG_SHIFT | argument.address
            self.arguments.append(tagged)
            so_far = self._uses.get(argument.allocation, anywhere)
            self._uses[argument.allocation] = so_far.merged(uses.get(number, Use()))
        self._argument_views = len(self.views)
        if ANYWHERE in uses:
            self._add_whole_allocations(others, anywhere)

    def _add_whole_allocations(self, others: Sequence[Allocation], use: Use) -> None:
        names = {view.allocation: view.name for view in reversed(self.views)}
        for allocation in sorted({*others, *names}, key=lambda each: (each.address, each.size)):
            if allocation.size > 0:
                whole = Extent.whole(allocation)
                self.views.append(View(names.get(allocation), allocation, whole, (whole,)))
                self._uses.setdefault(allocation, use)

    @property
    def has_signals(self) -> bool:
        return any(use.holds_signals for use in self._uses.values())

    @property
    def can_overflow(self) -> bool:
        """Whether the right offset into any tensor may need more than 32 bits."""
        return any(allocation.size > 2**31 for allocation in self._uses)

    def encode(self) -> list[int]:
        """The list that `read_address_space` in exports.cpp reads."""
        encoded = [len(self._uses), len(self.views), self._argument_views]
        for allocation, use in self._uses.items():
            encoded += [allocation.address, allocation.address + allocation.size, use.unit]
            encoded += [use.is_written, len(use.instructions) > 1, use.holds_signals]
            encoded.append(allocation.is_poisoned)
        numbers = {allocation: number for number, allocation in enumerate(self._uses)}
        for view in self.views:
            encoded += [numbers[view.allocation], len(view.bounds)]
            for extent in view.bounds:
                encoded += extent.encode(view.allocation)
        return encoded
