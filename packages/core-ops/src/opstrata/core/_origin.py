"""Where a function came from, and what a second registration under its name should do."""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def innermost(function: Callable[..., Any]) -> Any:
    """The function that the author wrote, under any decorators and partials."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return innermost(function.func)
    return function if hasattr(function, "__qualname__") else type(function).__call__


def place(function: Callable[..., Any]) -> str:
    function = innermost(function)
    code = getattr(function, "__code__", None)
    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"{function.__module__}.{function.__qualname__}{where}"


def replaces(what: str, old: Callable[..., Any], new: Callable[..., Any]) -> bool:
    """True for a reload, False for the same source under another import path; else it raises."""
    before, after = innermost(old), innermost(new)
    if before.__qualname__ == after.__qualname__:
        if before.__module__ == after.__module__:
            return True
        if _source(before) == _source(after):
            return False
    raise ValueError(
        f"{what} is already registered by {place(old)}, so {place(new)} cannot have that name; "
        "give one of them another name or namespace"
    )


def same_class_source(old: type, new: type) -> bool:
    """Whether two classes are one source under two import paths."""
    before, after = (
        {name: _source(value) for name, value in vars(cls).items() if inspect.isfunction(value)}
        for cls in (old, new)
    )
    return old.__qualname__ == new.__qualname__ and before == after


def _source(function: Any) -> list[str]:
    parts = (getattr(function, "__code__", function), getattr(function, "__defaults__", None))
    return list(_describe(parts, set()))


def fingerprint(values: Iterable[Any]) -> str:
    """A digest, equal in every process, of functions and of the helpers and constants they use."""
    return hashlib.sha256("\0".join(_describe(tuple(values), set())).encode()).hexdigest()


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, _VALUES):
        yield repr(value)
    elif isinstance(value, frozenset):
        yield from sorted(repr(member) for member in value if isinstance(member, _VALUES))
    elif isinstance(value, tuple):
        for member in value:
            yield from _describe(member, seen)
    elif isinstance(value, types.CodeType):
        yield from _describe((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from _describe((value.func, value.args, tuple(value.keywords.items())), seen)
    elif isinstance(value, types.FunctionType | types.MethodType) and id(value) not in seen:
        seen.add(id(value))
        yield from _describe(tuple(_used_by(value)), seen)


def _used_by(function: Any) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    if (function.__module__ or "").startswith(("torch.", "opstrata.core.")):
        return
    if not hasattr(function, "__code__") or function.__code__.co_filename.startswith("<opstrata"):
        return
    yield function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    names = list(_names(function.__code__))
    for found in map(function.__globals__.get, names):
        yield found
        if isinstance(found, types.ModuleType) and found is not torch:
            yield from map(vars(found).get, names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
