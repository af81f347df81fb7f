"""Bring a body's result to what the schema and the fake promised."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from opstrata.core import _torch
from opstrata.core._schema import Schema


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, member) for member in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(map_tensors(function, member) for member in value)
    return value


def copied(result: Any, contiguous: bool) -> Any:
    """Fresh results by a route that every tracer and transform can follow."""
    layout = torch.contiguous_format if contiguous else torch.preserve_format
    return map_tensors(lambda tensor: tensor.clone(memory_format=layout), result)


def settle(name: str, schema: Schema, contiguous: bool, result: Any, inputs: Any) -> Any:
    """Check the result's structure, and copy each tensor that is shared or wrongly laid out."""
    if schema.returns_tuple:
        members = result
    elif schema.results:
        members = (result,)
    else:
        members = ()
    fits = (
        isinstance(members, tuple | list)
        and len(members) == len(schema.results)
        and (bool(schema.results) or result is None)
        and all(
            isinstance(member, Tensor) or (member is None and type_.optional)
            for member, type_ in zip(members, schema.results, strict=True)
            if type_.name == "Tensor"
        )
    )
    if not fits:
        promised = str(schema).rpartition("-> ")[2] if schema.results else "None"
        got = map_tensors(lambda _: "Tensor", result)
        raise TypeError(
            f"{name} is annotated to return {promised} but returned {got!r}; "
            "make the body and its return annotation agree"
        )
    return unshared(tuple(result) if schema.returns_tuple else result, inputs, contiguous)


def is_apart(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether it shares memory with none of the others."""
    for other in others:  # noqa: SIM110 (a generator would double the cost)
        if other is not None and _torch.shares_storage(tensor, other):
            return False
    return True


def unshared(result: Any, inputs: Iterable[Any], contiguous: bool) -> Any:
    """With a copy of each tensor that shares memory with an input or with another result."""
    taken = list(tensors_in(inputs))

    def fresh(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        shared = any(_torch.shares_storage(tensor, other) for other in taken)
        if shared or (contiguous and not tensor.is_contiguous()):
            tensor = copied(tensor, contiguous)
        taken.append(tensor)
        return tensor

    return map_tensors(fresh, result)
