"""Turn a launch's Python arguments into the parameters of the kernel's IR."""

import operator
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.emulator._device import storages
from opstrata.emulator._device.execution import is_inside_call
from opstrata.emulator._engine.address_space import Allocation, Extent, View
from opstrata.emulator._runtime.session import Session

_FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f", "f32": "<f", "fp64": "<d"}
_NOTHING = Allocation(0, 0)


@dataclass(frozen=True)
class Pointer:
    """A tensor argument, and the storage that must outlive the launch."""

    view: View
    storage: torch.UntypedStorage | None


def flatten(
    session: Session, signature: dict[Any, Any], arguments: Sequence[Any]
) -> list[int | Pointer]:
    """Each parameter's bits, or its tensor. A host tensor raises, as in Triton's launcher."""
    if len(arguments) != len(signature):
        raise TypeError(
            f"function takes exactly {len(signature)} arguments ({len(arguments)} given)"
        )
    flat: list[int | Pointer] = []
    with torch._C.DisableTorchFunction():
        for (name, type_), argument in zip(signature.items(), arguments, strict=True):
            for leaf_name, leaf_type, leaf in _leaves(str(name), type_, argument):
                if leaf_type.startswith("*"):
                    flat.append(_pointer(session, leaf_name, leaf, len(flat)))
                else:
                    flat.append(_bits(leaf_type, leaf))
    return flat


def _leaves(name: str, type_: Any, argument: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(type_, tuple):
        for index, (member_type, member) in enumerate(zip(type_, argument, strict=True)):
            yield from _leaves(f"{name}[{index}]", member_type, member)
    elif type_.startswith("tensordesc"):
        # Taken apart as Triton does for a GPU that has no TMA. The sizes and strides come twice.
        sizes = [(name, "i64", size) for size in (*argument.shape, *argument.strides)]
        yield name, "*", _Described(argument.base)
        yield from sizes
        yield name, "i1", argument.padding == "nan"
        if hasattr(argument, "round_f32_to_tf32"):
            yield name, "i1", argument.round_f32_to_tf32
        yield from sizes
    elif type_ != "constexpr":
        yield name, type_, argument


@dataclass(frozen=True)
class _Described:
    """The base of a tensor descriptor, which has a shape of its own."""

    base: Any


def _bits(type_: str, value: Any) -> int:
    if type_ == "bf16":
        return _bits("fp32", value) >> 16
    if type_ in _FLOAT_FORMATS:
        try:
            data = struct.pack(_FLOAT_FORMATS[type_], value)
        except OverflowError:
            data = struct.pack(_FLOAT_FORMATS[type_], value * float("inf") * abs(value))
        return int.from_bytes(data, "little", signed=True)
    if type_ in ("i1", "u1"):
        return operator.index(value) & 1
    return (operator.index(value) + 2**63) % 2**64 - 2**63


def _pointer(session: Session, name: str, argument: Any, position: int) -> Pointer:
    tensor = argument
    while not isinstance(tensor, torch.Tensor) and hasattr(tensor, "base"):  # triton.reinterpret
        tensor = tensor.base
    if not isinstance(tensor, torch.Tensor):
        return _bare_pointer(name, argument, position)
    storage = tensor.untyped_storage()
    allocation = storages.allocation_of(storage)
    address = tensor.data_ptr() if allocation.address else 0
    is_for_gpu = session.runtime is not None and session.runtime.tracks_devices
    is_for_gpu = is_for_gpu and not is_inside_call()
    if is_for_gpu and address and not storages.is_reachable_from_gpu(storage):
        raise _inaccessible(position)
    if not allocation.address or not tensor.is_cpu:
        allocation, address = _NOTHING, 0
    extent = Extent(address, tensor.element_size(), tuple(tensor.shape), tensor.stride())
    bounds: tuple[Extent, ...] = (extent,)
    declared = session.probe.bounds
    if declared is not None and allocation.address in declared:
        views = declared[allocation.address]
        return Pointer(
            View(
                views[0].name, allocation, views[0].tensor, tuple(v.tensor for v in views), address
            ),
            storage,
        )
    if declared is not None or isinstance(argument, _Described):
        bounds = (Extent.whole(allocation),)
    return Pointer(View(name, allocation, extent, bounds, address), storage)


def _bare_pointer(name: str, argument: Any, position: int) -> Pointer:
    """An address, or any object with a `data_ptr()`. It may reach the whole of its allocation."""
    if argument is not None and not isinstance(argument, int) and not hasattr(argument, "data_ptr"):
        raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
    address = argument.data_ptr() if hasattr(argument, "data_ptr") else argument or 0
    if (storage := storages.storage_at(address)) is not None:
        allocation = storages.allocation_of(storage)
        whole = Extent.whole(allocation)
        return Pointer(View(name, allocation, whole, (whole,), address), storage)
    if address:
        raise _inaccessible(position)
    return Pointer(View(name, _NOTHING, Extent.whole(_NOTHING), (), 0), None)


def _inaccessible(position: int) -> ValueError:
    return ValueError(
        f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
    )
