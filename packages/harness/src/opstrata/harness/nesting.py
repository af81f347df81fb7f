"""Reach the tensors inside a call's containers and objects.

A tensor goes by its path: its parameter's name, or for one inside something a name such as
`caches[1]` or `metadata.lengths`.
"""

import copy
import dataclasses
import enum
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # torch's walker of nested values has no public name yet.

Arguments = Mapping[str, Any]

# What has no members. pytree would say so too, at many times the cost.
_SINGLE = (Tensor, int, float, str, type(None), torch.dtype, torch.Size)
# These lead to the rest of the program, and not to a call's own data.
_SHARED_BY_ALL = (ModuleType, enum.Enum, logging.Logger)


def leaves(name: str, value: Any, opens_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """The value, or each member of it if it has any, with its path."""
    return _leaves(name, value, set() if opens_objects else None)


def _leaves(name: str, value: Any, opened: set[int] | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _SINGLE):
        yield name, value
        return
    for keys, leaf in pytree.tree_flatten_with_path(value)[0]:
        path, fields = name + pytree.keystr(keys), _fields_of_record(leaf)
        if fields is None and opened is not None and _is_object_with_tensors(leaf):
            fields = {} if id(leaf) in opened else _attributes_of(leaf)
            opened.add(id(leaf))
        if fields is None:
            yield path, leaf
        else:
            for field, member in fields.items():
                yield from _leaves(f"{path}.{field}", member, opened)


def _fields_of_record(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass or a namespace, which pytree takes for a single value."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _attributes_of(value)
    return None


def _attributes_of(value: Any) -> dict[str, Any]:
    slots = [
        name
        for each in type(value).__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})


def _is_object_with_tensors(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, _SINGLE + _SHARED_BY_ALL):
            continue
        if callable(each) and not isinstance(each, torch.nn.Module):
            continue
        seen.add(id(each))
        members = pytree.tree_leaves(_attributes_of(each))
        if any(isinstance(member, Tensor) for member in members):
            return True
        pending += members
    return False


def tensors_of(arguments: Arguments, opens_objects: bool = True) -> dict[str, Tensor]:
    """Each tensor, by its path."""
    return {
        path: leaf
        for name, value in arguments.items()
        for path, leaf in leaves(name, value, opens_objects)
        if isinstance(leaf, Tensor)
    }


def held_by_objects(arguments: Arguments) -> set[str]:
    """The paths of the tensors inside an object that is no container, dataclass or namespace."""
    return tensors_of(arguments).keys() - tensors_of(arguments, opens_objects=False).keys()


def tensors_in(value: Any) -> list[Tensor]:
    """Each tensor in any nest of containers."""
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[str, Tensor], Any], arguments: Arguments) -> dict[str, Any]:
    """The arguments, with `function(path, tensor)` in place of each tensor.

    Whatever holds a tensor is copied, and so stays as it is.
    """
    return {name: _mapped(function, name, value, {}) for name, value in arguments.items()}


def _mapped(
    function: Callable[[str, Tensor], Any], path: str, value: Any, copied: dict[int, Any]
) -> Any:
    """`copied` has each object's copy by the object's id, since objects may refer to each other."""
    if isinstance(value, _SINGLE):
        return function(path, value) if isinstance(value, Tensor) else value
    if id(value) in copied:
        return copied[id(value)]
    members, structure = pytree.tree_flatten_with_path(value)
    if not structure.is_leaf():
        mapped = [_mapped(function, path + pytree.keystr(k), each, copied) for k, each in members]
        return pytree.tree_unflatten(mapped, structure)
    if (fields := _fields_of_record(value)) is not None:
        twin = copy.copy(value)
    elif _is_object_with_tensors(value):
        twin = copied[id(value)] = copy.copy(value)
        fields = _attributes_of(value)
    else:
        return value
    for field, member in fields.items():  # It may be frozen.
        object.__setattr__(twin, field, _mapped(function, f"{path}.{field}", member, copied))
    return twin


def replaced(arguments: Arguments, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments, with these tensors at their paths."""
    return map_tensors(tensors.get, arguments)


def parameter_of(path: str) -> str:
    return re.split(r"[\[.]", path, maxsplit=1)[0]
