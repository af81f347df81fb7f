"""Check each access of an interpreted kernel before it happens, and count the bytes.

A pointer carries the number of its allocation in its top 16 bits, which no real address uses, so
one that strays into a neighbouring tensor is still known to have strayed.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from opstrata.bench._triton._floats import Array
from opstrata.bench._triton._records import KernelFault

_TAG = 48


class _View:
    """The elements of one tensor, numbered from 0 in the order of their addresses."""

    def __init__(self, start: int, dims: list[tuple[int, int]], writable: bool) -> None:
        self.start, self.writable = start, writable
        self.dims: list[tuple[int, int]] = []  # Stride and size, innermost first.
        span = 1
        for stride, size in sorted(dim for dim in dims if dim[0] and dim[1] > 1):
            if stride < span:  # Dimensions that interleave: all that they span is allowed.
                self.dims = [(1, span + stride * (size - 1))]
            elif self.dims and stride == self.dims[-1][0] * self.dims[-1][1]:
                self.dims[-1] = (self.dims[-1][0], self.dims[-1][1] * size)
            else:
                self.dims.append((stride, size))
            span += stride * (size - 1)
        empty = any(size == 0 for _, size in dims)
        self.size = 0 if empty else int(np.prod([size for _, size in self.dims]))

    def number(self, offsets: Array) -> Array:
        """The number of the element at each offset of the storage, or -1."""
        rest = offsets - self.start
        if not self.size or self.dims == [(1, self.size)]:
            return np.where((rest >= 0) & (rest < self.size), rest, -1)
        inside, number = rest >= 0, np.zeros_like(rest)
        for stride, size in reversed(self.dims):
            index, rest = np.divmod(rest, stride)
            inside &= index < size
            number = number * size + index
        return np.where(inside & (rest == 0), number, -1)


@dataclass
class _Allocation:
    name: str
    tensor: Tensor  # Held, so that its address is not reused.
    address: int
    unit: int
    views: list[_View]
    # For each element, the serial numbers of its last writer and of its first reader in a launch.
    writer: Array | None = None
    reader: Array | None = None
    unfiled_reads: list[tuple[int, Array]] = field(default_factory=list)

    def shadow(self) -> Array:
        return np.zeros(sum(view.size for view in self.views), np.int32)


class Memory:
    """An op's arguments may be touched only at their own elements, and other tensors anywhere."""

    def __init__(
        self, arguments: Mapping[str, Any], writable: Collection[str] | None, count_bytes: bool
    ) -> None:
        self.moved = self.requested = 0
        self._count_bytes = count_bytes
        self._allocations: list[_Allocation] = []
        self._tags: dict[int, int] = {}
        self._program = self._first_of_launch = 0
        self._synchronised = False
        for name, value in arguments.items():
            for tensor in value if isinstance(value, list | tuple) else (value,):
                if isinstance(tensor, Tensor):
                    self._declare(name, tensor, writable is None or name in writable)

    def pointer(self, name: str, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._tags:
            whole = _View(0, [(1, storage.nbytes() // tensor.element_size())], writable=True)
            self._add(name, tensor).views.append(whole)
        address = storage.data_ptr() + tensor.storage_offset() * tensor.element_size()
        return self._tags[storage.data_ptr()] << _TAG | int(address)

    def largest(self) -> int:
        """The most elements that any one tensor has."""
        return max((view.size for each in self._allocations for view in each.views), default=0)

    def start_launch(self) -> None:
        self._first_of_launch = self._program + 1
        for allocation in self._allocations:
            allocation.unfiled_reads.clear()

    def start_program(self) -> None:
        self._program += 1
        self._synchronised = False

    @staticmethod
    def untagged(pointers: Array) -> Array:
        return pointers & np.uint64(2**_TAG - 1)

    def load(self, pointers: Array, size: int) -> None:
        for allocation, elements in self._resolve("load", pointers, size):
            self._require_no_other(allocation.writer, elements, allocation, "loads", "stored")
            allocation.unfiled_reads.append((self._program, elements))
            if self._count_bytes:
                mine = self._readers(allocation)[elements] == self._program
                self.moved += _distinct(elements[mine]) * allocation.unit
                self.requested += _distinct(elements) * allocation.unit

    def store(self, pointers: Array, size: int, repeats: Array | None) -> None:
        """`repeats` marks the lanes that may store again what memory holds already."""
        fresh = pointers if repeats is None else pointers[~repeats]
        for allocation, elements in self._resolve("store", fresh, size):
            if allocation.writer is None:
                allocation.writer = allocation.shadow()
            if size >= allocation.unit:
                self._require_no_other(allocation.writer, elements, allocation, "stores", "stored")
                readers = self._readers(allocation)
                self._require_no_other(readers, elements, allocation, "stores", "loaded")
                allocation.writer[elements] = self._program
        self.moved += pointers.size * size
        self.requested += pointers.size * size

    def atomic(self, pointers: Array, size: int, *, scalar: bool) -> None:
        for allocation, elements in self._resolve("update", pointers, size):
            self._require_no_other(allocation.writer, elements, allocation, "updates", "stored")
        # A lock or a counter of finished programs orders what follows it, in ways not modelled.
        self._synchronised |= scalar
        self.moved += 2 * pointers.size * size
        self.requested += 2 * pointers.size * size

    def require_inside(self, access: str, pointers: Array, size: int) -> None:
        for _ in self._resolve(access, pointers, size):
            pass

    def name_at(self, pointers: Array) -> str:
        return next(self._resolve("load", pointers[:1], 1))[0].name

    def _declare(self, name: str, tensor: Tensor, writable: bool) -> None:
        tag = self._tags.get(tensor.untyped_storage().data_ptr())
        allocation = self._add(name, tensor) if tag is None else self._allocations[tag - 1]
        scale = tensor.element_size() / allocation.unit
        dims = [(int(s * scale), n) for s, n in zip(tensor.stride(), tensor.shape, strict=True)]
        view = _View(int(tensor.storage_offset() * scale), [*dims, (1, int(scale) or 1)], writable)
        allocation.views.insert(0 if writable else len(allocation.views), view)

    def _add(self, name: str, tensor: Tensor) -> _Allocation:
        address = tensor.untyped_storage().data_ptr()
        self._allocations.append(_Allocation(name, tensor, address, tensor.element_size(), []))
        self._tags[address] = len(self._allocations)
        return self._allocations[-1]

    def _resolve(
        self, access: str, pointers: Array, size: int
    ) -> Iterator[tuple[_Allocation, Array]]:
        """Each allocation that the pointers reach, and the numbers of its elements."""
        addresses = pointers.view(np.int64)
        while addresses.size:
            allocation, base = self._owner(access, int(addresses[0]))
            offsets = addresses - base
            near = np.abs(offsets) < 2 ** (_TAG - 1)
            if base < 2**_TAG:
                near = (offsets >= 0) & (offsets < allocation.tensor.untyped_storage().nbytes())
            offsets, addresses = (
                (offsets, addresses[:0]) if near.all() else (offsets[near], addresses[~near])
            )
            unit = allocation.unit
            if size > unit and (misaligned := (offsets + allocation.address) % size).any():
                raise KernelFault(
                    "misaligned",
                    f"the {size}-byte {access} of {allocation.name} is {misaligned.max()} bytes "
                    "off its alignment",
                )
            offsets = offsets // unit
            if size > unit:
                offsets = (offsets[:, None] + np.arange(size // unit)).ravel()
            yield allocation, self._elements(access, allocation, offsets)

    def _owner(self, access: str, address: int) -> tuple[_Allocation, int]:
        for tag, allocation in enumerate(self._allocations, 1):
            base = tag << _TAG | allocation.address
            if abs(address - base) < 2 ** (_TAG - 1):
                return allocation, base
        for allocation in self._allocations:  # A pointer that was made from an integer.
            if 0 <= address - allocation.address < allocation.tensor.untyped_storage().nbytes():
                return allocation, allocation.address
        raise KernelFault("out of bounds", f"the {access} is at an address in none of the tensors")

    def _elements(self, access: str, allocation: _Allocation, offsets: Array) -> Array:
        elements, before = None, 0
        for view in allocation.views:
            number = view.number(offsets)
            if elements is not None:
                number = np.where((elements < 0) & (number >= 0), number + before, elements)
            if access != "load" and not view.writable and (number >= before).any():
                raise KernelFault(
                    "changed input",
                    f"the {access} writes to {allocation.name}, which is not in mutates_args",
                )
            elements, before = number, before + view.size
            if number.min() >= 0:
                return number
        assert elements is not None
        raise _out_of_bounds(access, allocation, int(offsets[np.argmax(elements < 0)]))

    def _readers(self, allocation: _Allocation) -> Array:
        """Reads are filed only once someone asks, which spares tensors that are never written."""
        if allocation.reader is None:
            allocation.reader = allocation.shadow()
        for program, elements in allocation.unfiled_reads:
            unread = allocation.reader[elements] < self._first_of_launch
            allocation.reader[elements[unread]] = program
        allocation.unfiled_reads.clear()
        return allocation.reader

    def _require_no_other(
        self, shadow: Array | None, elements: Array, allocation: _Allocation, does: str, did: str
    ) -> None:
        if shadow is None or self._synchronised:
            return
        others = shadow[elements]
        clash = (others >= self._first_of_launch) & (others != self._program)
        if clash.any():
            first = int(np.argmax(clash))
            raise KernelFault(
                "overlapping writes" if (does, did) == ("stores", "stored") else "race",
                f"it {does} element {elements[first]} of {allocation.name}, which program number "
                f"{others[first] - self._first_of_launch} of the same launch {did}; on a GPU "
                "programs run in any order",
            )


def _distinct(elements: Array) -> int:
    ascending = bool((elements[1:] > elements[:-1]).all())
    return elements.size if ascending else np.unique(elements).size


def _out_of_bounds(access: str, allocation: _Allocation, offset: int) -> KernelFault:
    tensor = allocation.tensor
    offset -= int(tensor.storage_offset())
    wrapped = any(
        view.number(np.array([offset + tensor.storage_offset() + 2**32]))[0] >= 0
        for view in allocation.views
    )
    return KernelFault(
        "out of bounds",
        f"the {access} at offset {offset} is outside {allocation.name}, which has shape "
        f"{list(tensor.shape)} and strides {list(tensor.stride())}"
        + "; a 32-bit offset overflowed, so widen the index with .to(tl.int64)"
        * wrapped,
    )
