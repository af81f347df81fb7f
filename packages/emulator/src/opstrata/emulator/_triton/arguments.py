"""Turn a launch's Python arguments into the parameters of the kernel's IR."""

import operator
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opstrata.emulator._engine.address_space import Allocation, Extent, Spare, View
from opstrata.emulator._runtime.memory import Block
from opstrata.emulator._runtime.runtime import Runtime
from opstrata.emulator._runtime.session import Session

_FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f", "f32": "<f", "fp64": "<d"}
_NOTHING = Allocation(0, 0)


class HostPointer(ValueError):
    """What Triton raises for a tensor that the GPU cannot reach."""


class Pointer(NamedTuple):
    """A tensor argument, the storage that must outlive the launch, and its block on the GPU."""

    view: View
    storage: torch.UntypedStorage | None
    block: Block | None
    descriptor: Any = None  # If it is the base of one.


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
                if isinstance(leaf, _Described):
                    pointer = _pointer(session, leaf_name, leaf, len(flat))
                    flat.append(pointer._replace(descriptor=leaf.descriptor))
                elif leaf_type.startswith("*"):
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
        yield name, "*", _Described(argument.base, argument)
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
    descriptor: Any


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
        return _bare_pointer(session, name, argument, position)
    storage = tensor.untyped_storage()
    allocation, block = allocation_of(session.runtime, storage)
    address = tensor.data_ptr() if allocation.address else 0
    if address and block is None and not _is_reachable_on_host(session, storage):
        raise _inaccessible(position)
    extent = Extent(address, tensor.element_size(), tuple(tensor.shape), tensor.stride())
    bounds: tuple[Extent, ...] = (extent,)
    declared = session.probe.bounds
    if declared is not None and allocation.address in declared:
        views = declared[allocation.address]
        bounds = tuple(view.tensor for view in views)
        return Pointer(View(views[0].name, allocation, bounds[0], bounds, address), storage, block)
    if declared is not None or isinstance(argument, _Described):
        bounds = (Extent.whole(allocation),)
    spare = Spare()
    if address and not session.is_strict and not session.is_private:
        # In a graph's pool, padding holds whatever was there before.
        begin, is_pooled = storage.data_ptr(), block is not None and block.is_pooled
        end = min(begin + storage.nbytes(), allocation.address + allocation.size)
        spare = Spare(begin, end, is_pooled)
    return Pointer(View(name, allocation, extent, bounds, address, spare), storage, block)


def allocation_of(
    runtime: Runtime | None, storage: torch.UntypedStorage
) -> tuple[Allocation, Block | None]:
    """The storage's memory, and its block if the GPU can reach it."""
    address = 0 if storage.device.type == "meta" else storage.data_ptr()
    if not address:
        return _NOTHING, None
    if runtime is not None and (block := runtime.block_at(address)):
        return block.allocation, block
    return Allocation(address, storage.nbytes()), None


def _is_reachable_on_host(session: Session, storage: torch.UntypedStorage) -> bool:
    reaches_host = session.probe.reaches_host
    return storage.device.type == "cpu" and reaches_host is not None and reaches_host(storage)


def _bare_pointer(session: Session, name: str, argument: Any, position: int) -> Pointer:
    """An address, or any object with a `data_ptr()`. It may reach the whole of its allocation."""
    if argument is not None and not isinstance(argument, int) and not hasattr(argument, "data_ptr"):
        raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
    address = argument.data_ptr() if hasattr(argument, "data_ptr") else argument or 0
    if not address:
        return Pointer(View(name, _NOTHING, Extent.whole(_NOTHING), (), 0), None, None)
    if session.runtime is None or (block := session.runtime.block_at(address)) is None:
        raise _inaccessible(position)
    whole = Extent.whole(block.allocation)
    return Pointer(View(name, block.allocation, whole, (whole,), address), None, block)


def _inaccessible(position: int) -> HostPointer:
    return HostPointer(
        f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
    )
