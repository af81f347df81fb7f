"""Bring a body's result to what the schema and the fake promised."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opstrata.core._schema.schema import Schema, Spec
from opstrata.core._torch.dispatch import shares_storage
from opstrata.core._torch.tracing import tree_map_only


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An op's values nest only in lists, and pytree would cost more than a whole call."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return function(value) if isinstance(value, Tensor) else tree_map_only(Tensor, function, value)


def needs_grad(values: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(values))


def copied(result: Any, contiguous: bool) -> Any:
    """Fresh results by a route that every tracer and transform can follow."""
    layout = torch.contiguous_format if contiguous else torch.preserve_format
    return map_tensors(lambda tensor: tensor.clone(memory_format=layout), result)


def settle(name: str, spec: Spec, result: Any, inputs: Iterable[Any]) -> Any:
    """Check the result's structure, and copy each tensor that is shared or wrongly laid out."""
    schema = spec.schema
    if result is None and not schema.results:
        return None
    if not _fits(schema, result):
        promised = str(schema).rpartition("-> ")[2] if schema.results else "None"
        got = map_tensors(lambda _: "Tensor", result)
        raise TypeError(
            f"{name} is annotated to return {promised} but returned {got!r}; "
            "make the body and its return annotation agree"
        )
    return unshared(tuple(result) if schema.returns_tuple else result, inputs, spec.contiguous)


def _fits(schema: Schema, result: Any) -> bool:
    members = result if schema.returns_tuple else (result,)
    if not isinstance(members, tuple | list) or len(members) != len(schema.results):
        return False
    return all(
        isinstance(member, Tensor) or (member is None and type_.optional)
        for member, type_ in zip(members, schema.results, strict=True)
        if type_.name == "Tensor"
    )


def is_apart(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether it shares memory with none of the others."""
    for other in others:  # noqa: SIM110 (a generator would double the cost)
        if other is not None and shares_storage(tensor, other):
            return False
    return True


def unshared(result: Any, inputs: Iterable[Any], contiguous: bool) -> Any:
    """With a copy of each tensor that shares memory with an input or with another result."""
    taken = tensors_in(inputs)

    def fresh(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor
        if not is_apart(tensor, *taken) or (contiguous and not tensor.is_contiguous()):
            tensor = copied(tensor, contiguous)
        taken.append(tensor)
        return tensor

    return map_tensors(fresh, result)
