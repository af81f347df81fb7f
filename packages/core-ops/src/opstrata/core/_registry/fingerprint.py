"""A digest of functions, which changes when their code does."""

import functools
import hashlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def fingerprint(values: Iterable[Any], *, reads_globals: bool = True) -> str:
    """A digest, equal in every process, of functions and of the constants that they capture.

    With `reads_globals` it covers the helpers and the constants of their modules too.
    """
    texts, seen, waiting = [], {}, list(values)
    while waiting:
        value = waiting.pop()
        if isinstance(value, VALUES):
            texts.append(repr(value))
        elif isinstance(value, frozenset):
            texts += sorted(repr(member) for member in value if isinstance(member, VALUES))
        elif isinstance(value, types.CodeType):
            waiting += value.co_code, value.co_names, value.co_consts
        elif isinstance(value, tuple | functools.partial):
            waiting += parts_of(value)
        elif isinstance(value, types.FunctionType | types.MethodType) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _used_by(value, reads_globals)
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def parts_of(value: Any) -> tuple[Any, ...]:
    """The values that a tuple, a partial or a function was made from."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    captured = tuple(map(_contents, value.__closure__ or ()))
    return captured, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and the attributes that the code, or any function inside it, refers to."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _used_by(function: Any, reads_globals: bool) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    code = getattr(function, "__code__", None)
    is_library = (function.__module__ or "").startswith(("torch.", "opstrata.core."))
    if is_library or code is None or code.co_filename.startswith("<opstrata"):
        return
    yield code, parts_of(function)
    names = list(names_in(code)) if reads_globals else []
    for found in map(function.__globals__.get, names):
        yield found
        if isinstance(found, types.ModuleType) and found is not torch:
            yield from map(vars(found).get, names)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet, so it may come to hold anything.
        return cell
