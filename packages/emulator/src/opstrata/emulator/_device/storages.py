"""Which storages count as GPU memory.

The device is kept for the storage and not the tensor, so views and parameters share it for free.
The list outlasts a block, so a tensor that is cached in one is on the GPU again in the next.
"""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opstrata.emulator._device import torch_private
from opstrata.emulator._engine.address_space import Allocation

# NaN in each float type of two bytes or more. Mirrors `kPoison` in memory.cpp.
_POISON = 0x7FF5
# Memory that is never touched costs nothing, so a larger `torch.empty` is left as it is.
_MOST_POISONED_BYTES = 2**28


class _Entry(weakref.ref[UntypedStorage]):
    """`device` is None for pinned host memory. `is_pooled` says that a CUDA graph allocated it."""

    __slots__ = ("device", "is_poisoned", "is_pooled", "key", "size")
    device: int | None
    is_poisoned: bool
    is_pooled: bool
    key: int
    size: int


_entries: dict[int, _Entry] = {}
allocated_bytes: Counter[int | None] = Counter()
peak_bytes: Counter[int | None] = Counter()


def place(storage: UntypedStorage, device: int | None, *, is_pooled: bool = False) -> None:
    """From now on the storage is on this GPU, or with None is pinned. One that is placed stays."""
    if id(storage) in _entries:
        return
    entry = _entries[id(storage)] = _Entry(storage, _forget)
    entry.device, entry.is_poisoned, entry.is_pooled = device, False, is_pooled
    entry.key, entry.size = id(storage), storage.nbytes()
    allocated_bytes[device] += entry.size
    peak_bytes[device] = max(peak_bytes[device], allocated_bytes[device])


def unplace(storage: UntypedStorage) -> None:
    """From now on the storage is plain host memory again."""
    if id(storage) in _entries:
        _forget(_entries[id(storage)])


def _forget(entry: Any, entries: Any = _entries, allocated: Any = allocated_bytes) -> None:
    """The globals are bound here because this may run while Python shuts down."""
    entries.pop(entry.key, None)
    allocated[entry.device] -= entry.size


def poison(storage: UntypedStorage) -> None:
    """Fill new GPU memory with a pattern by which a kernel's load knows that nothing wrote it."""
    if 2 <= storage.nbytes() <= _MOST_POISONED_BYTES:
        with torch_private.unobserved():
            torch.empty(0, dtype=torch.int16, device="cpu").set_(storage).fill_(_POISON)
        _entries[id(storage)].is_poisoned = True


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    with torch_private.without_function_modes():
        return torch_private.storage_of(tensor)


def device_of(tensor: Tensor) -> int | None:
    """The index of the tensor's GPU, or None if it is not on one."""
    entry = _entries.get(id(storage_of(tensor)))
    return None if entry is None else entry.device


def device_of_storage(storage: UntypedStorage) -> int | None:
    entry = _entries.get(id(storage))
    return None if entry is None else entry.device


def is_reachable_from_gpu(storage: UntypedStorage | None) -> bool:
    return id(storage) in _entries


def is_pinned(tensor: Tensor) -> bool:
    entry = _entries.get(id(storage_of(tensor)))
    return entry is not None and entry.device is None


def is_pooled(storage: UntypedStorage) -> bool:
    entry = _entries.get(id(storage))
    return entry is not None and entry.is_pooled


def reachable_from_gpu() -> list[UntypedStorage]:
    """All GPU memory and all pinned memory."""
    storages = (entry() for entry in list(_entries.values()))
    return [storage for storage in storages if storage is not None]


def storage_at(address: int) -> UntypedStorage | None:
    """The GPU or pinned memory that holds this address."""
    for storage in reachable_from_gpu():
        if 0 <= address - storage.data_ptr() < storage.nbytes():
            return storage
    return None


def allocation_of(storage: UntypedStorage) -> Allocation:
    entry = _entries.get(id(storage))
    address = storage.data_ptr() if storage.device.type == "cpu" else 0
    size = storage.nbytes() if address else 0
    return Allocation(address, size, entry is not None and entry.is_poisoned)
