"""Reach the tensors inside a call's containers and objects.

A tensor goes by its path: its parameter's name, or for one inside something a name such as
`caches[1]` or `metadata.lengths`.
"""

import copy
import dataclasses
import enum
import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from types import MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # torch's walker of nested values has no public name yet.

Arguments = Mapping[str, Any]
Leaves = Iterator[tuple[str, Any]]

# What has no members. pytree would say so too, at many times the cost.
_SINGLE = (Tensor, int, float, str, type(None), torch.dtype, torch.Size)
_DEEPEST_RECORD = 4  # Records may refer to each other.


def leaves(name: str, value: Any) -> Leaves:
    """The value, or each member of it if it has any, with its path.

    An object's tensor that only repeats another of its tensors, or views one, is left out.
    """
    if isinstance(value, _SINGLE):
        yield name, value
        return
    for keys, leaf in pytree.tree_flatten_with_path(value)[0]:
        path = name + pytree.keystr(keys)
        members = {} if isinstance(leaf, _SINGLE) else dict(_inside(path, leaf, set()))
        if _is_record(leaf) or _holds_tensors(members):
            views = _views_among(members, leaf)
            yield from ((path, each) for path, each in members.items() if path not in views)
        else:
            yield path, leaf


def _inside(path: str, value: Any, seen: set[int]) -> Leaves:
    """All that can be reached from the value. `seen` has the id of each object on the way."""
    members = None if isinstance(value, _SINGLE) else _members_of(value)
    if members is None:
        yield path, value
    elif id(value) not in seen:
        seen.add(id(value))
        for step, member in members.items():
            yield from _inside(path + step, member, seen)


def _members_of(value: Any) -> dict[str, Any] | None:
    """Each by how a path goes on to it, as ".keys" or "[0]". None if it is not to be opened."""
    if isinstance(value, torch.nn.Module):
        public = {name: each for name, each in vars(value).items() if name not in _of_any_module()}
        children = value.named_parameters(recurse=False), value.named_buffers(recurse=False)
        attributes = public | dict(children[0]) | dict(children[1]) | dict(value.named_children())
        return {f".{name}": each for name, each in attributes.items()}
    if _is_shared_by_all(value) or callable(value):
        return None
    members = {f".{name}": each for name, each in _attributes_of(value).items()}
    if isinstance(value, dict):
        return members | {f"[{key!r}]": each for key, each in value.items()}
    if isinstance(value, list | tuple):
        return members | {f"[{index}]": each for index, each in enumerate(value)}
    return members or None


@functools.cache
def _of_any_module() -> set[str]:
    return set(vars(torch.nn.Module()))


def _attributes_of(value: Any) -> dict[str, Any]:
    slots = [
        name
        for each in type(value).__mro__
        if "__slots__" in vars(each)
        for name, member in vars(each).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})


def _is_shared_by_all(value: Any) -> bool:
    """Whether it leads to the rest of the program, and not to a call's own data."""
    if callable(value):
        return not isinstance(value, torch.nn.Module | MethodType | functools.partial)
    return isinstance(value, ModuleType | enum.Enum | logging.Logger)


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, SimpleNamespace)


def _holds_tensors(members: Mapping[str, Any]) -> bool:
    return any(isinstance(each, Tensor) for each in members.values())


def _views_among(members: Mapping[str, Any], owner: Any) -> dict[str, str]:
    """For each tensor that is part of another, that one's path. A record's need not stay so."""
    tensors = {path: each for path, each in members.items() if isinstance(each, Tensor)}
    wholes: list[str] = []
    views = {}
    for path in sorted(tensors, key=lambda path: -tensors[path].numel()):
        for whole in wholes:
            is_view = not _is_record(owner) and _lies_in(tensors[path], tensors[whole])
            if is_view or tensors[path] is tensors[whole]:
                views[path] = whole
                break
        else:
            wholes.append(path)
    return views


def _lies_in(part: Tensor, whole: Tensor) -> bool:
    if part.untyped_storage() is not whole.untyped_storage() or part.dtype != whole.dtype:
        return False
    first = int(part.storage_offset() - whole.storage_offset())
    last = first + sum(
        (size - 1) * step for size, step in zip(part.shape, part.stride(), strict=True)
    )
    return whole.is_contiguous() and 0 <= first <= last < whole.numel()


def tensors_of(arguments: Arguments) -> dict[str, Tensor]:
    """Each tensor, by its path."""
    return {
        path: leaf
        for name, value in arguments.items()
        for path, leaf in leaves(name, value)
        if isinstance(leaf, Tensor)
    }


def held_by_objects(arguments: Arguments) -> set[str]:
    """The paths of the tensors inside an object that is no container, dataclass or namespace."""
    paths: set[str] = set()
    pending = list(arguments.items())
    while pending:
        path, value = pending.pop()
        is_open = _is_record(value) or not pytree.tree_is_leaf(value)
        if not is_open and not isinstance(value, Tensor):
            paths |= tensors_of({path: value}).keys()
        elif is_open and tensors_of({path: value}) and path.count(".") < _DEEPEST_RECORD:
            pending += [(path + step, each) for step, each in (_members_of(value) or {}).items()]
    return paths


def tensors_in(value: Any) -> list[Tensor]:
    """Each tensor in any nest of containers."""
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[str, Tensor], Any], arguments: Arguments) -> dict[str, Any]:
    """The arguments, with `function(path, tensor)` in place of each tensor.

    An object that holds a tensor is copied whole, and so stays as it is.
    """
    return {name: _mapped(function, name, value) for name, value in arguments.items()}


def _mapped(function: Callable[[str, Tensor], Any], path: str, value: Any) -> Any:
    if isinstance(value, _SINGLE):
        return function(path, value) if isinstance(value, Tensor) else value
    members, structure = pytree.tree_flatten_with_path(value)
    if structure.is_leaf():
        return _mapped_object(function, path, value)
    mapped = [_mapped(function, path + pytree.keystr(keys), each) for keys, each in members]
    return pytree.tree_unflatten(mapped, structure)


def _mapped_object(function: Callable[[str, Tensor], Any], path: str, value: Any) -> Any:
    members = dict(_inside(path, value, set()))
    if not _is_record(value) and not _holds_tensors(members):
        return value
    views = _views_among(members, value)
    copies: dict[int, Any] = {}  # By the id of the original, as `deepcopy` takes them.
    for each_path, member in members.items():
        if isinstance(member, Tensor) and each_path not in views:
            copies[id(member)] = function(each_path, member)
        elif not isinstance(member, _SINGLE) and not _can_be_copied(member):
            copies[id(member)] = member
    for each_path, whole_path in views.items():
        view, whole = members[each_path], members[whole_path]
        new = copies[id(whole)]
        if view is not whole and new.shape == whole.shape and new.is_contiguous():
            start = new.storage_offset() + view.storage_offset() - whole.storage_offset()
            copies[id(view)] = new.as_strided(view.shape, view.stride(), start)
    return copy.deepcopy(value, copies)


def _can_be_copied(value: Any) -> bool:
    """A lock or an open file cannot, and the copy of its owner shares it."""
    if _is_shared_by_all(value):
        return False
    try:
        copy.copy(value)
    except TypeError:
        return False
    return True


def replaced(arguments: Arguments, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments, with these tensors at their paths."""
    return map_tensors(tensors.get, arguments)


def parameter_of(path: str) -> str:
    return re.split(r"[\[.]", path, maxsplit=1)[0]
