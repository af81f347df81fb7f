"""Where a function or a class came from, and what a second one under its name should do."""

import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opstrata.core._fingerprint import fingerprint

_VALUES = (bool, int, float, complex, str, bytes, frozenset, torch.dtype, torch.device)


class Repeat(enum.Enum):
    """Why a name may be registered a second time."""

    SAME = enum.auto()  # It is the same function.
    OTHER_IMPORT_PATH = enum.auto()  # One file was imported under two names. The first stays.
    RELOAD = enum.auto()  # A module or a notebook's cell has run again. The second replaces it.


@dataclass(frozen=True, eq=False)
class Origin:
    """A function or a class, and what was running when it was registered.

    Attributes:
        value: The function or the class.
        load: Objects that are new each time that its own module is loaded.
        runner: The name of the module whose top-level code was running, if any.
        run: That code, which is new each time that a module or a cell runs.
    """

    value: Any
    load: tuple[object, object]
    runner: str | None
    run: types.CodeType | None


def origin_of(value: Callable[..., Any]) -> Origin:
    """For a registration that is happening now."""
    module = sys.modules.get(innermost(value).__module__)
    load = module, getattr(module, "__spec__", None)
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_name.startswith(("<module>", "<cell")):
        frame = frame.f_back
    if frame is None:
        return Origin(value, load, None, None)
    return Origin(value, load, frame.f_globals.get("__name__"), frame.f_code)


def repeat_of(what: str, old: Origin, new: Origin) -> Repeat:
    """Why `new` may take the name of `old`. Raises ValueError if it is simply another body."""
    if are_same(old.value, new.value):
        return Repeat.SAME
    before, after = innermost(old.value), innermost(new.value)
    if before.__qualname__ == after.__qualname__:
        if before.__module__ == after.__module__ and _has_run_again(old, new):
            return Repeat.RELOAD
        if _is_other_import_path(old, new):
            return Repeat.OTHER_IMPORT_PATH
    other = place(new.value)
    if other == place(old.value):
        other = "another that was made there from other values"
    raise ValueError(
        f"{what} is already registered by {place(old.value)}, so {other} cannot have that name; "
        "give one of them another name or namespace"
    )


def innermost(function: Callable[..., Any]) -> Any:
    """What the author wrote, under any decorators and partials."""
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return innermost(function.func)
    return function if hasattr(function, "__qualname__") else type(function).__call__


def place(function: Callable[..., Any]) -> str:
    """As in "acme.ops.swish (acme/ops.py:12)"."""
    function = innermost(function)
    code = getattr(function, "__code__", None)
    where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
    return f"{function.__module__}.{function.__qualname__}{where}"


def are_same(first: Any, second: Any, depth: int = 8) -> bool:
    """Whether two values are one, or were made by one expression from the same values."""
    if first is second:
        return True
    if type(first) is not type(second) or depth == 0:
        return False
    if isinstance(first, (*_VALUES, types.MethodType)):
        return bool(first == second)
    if isinstance(first, types.FunctionType):
        if first.__code__ is not second.__code__ or first.__globals__ is not second.__globals__:
            return False
    elif not isinstance(first, tuple | functools.partial):
        return False
    own, other = _parts(first), _parts(second)
    return len(own) == len(other) and all(
        are_same(one, two, depth - 1) for one, two in zip(own, other, strict=True)
    )


def _parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, types.FunctionType):
        captured = tuple(map(_contents, value.__closure__ or ()))
        return captured, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return tuple(value)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet, so it may come to hold anything.
        return cell


def _has_run_again(old: Origin, new: Origin) -> bool:
    before, after = innermost(old.value), innermost(new.value)
    # A notebook's cells share their globals. Two files may be loaded under one name, and do not.
    if getattr(before, "__globals__", None) is not getattr(after, "__globals__", None):
        files = _file_of(before), _file_of(after)
        if all(map(os.path.isfile, files)) and not Path(files[0]).samefile(files[1]):
            return False
    if any(one is not other for one, other in zip(old.load, new.load, strict=True)):
        return True
    return old.runner == new.runner and old.run is not new.run


def _is_other_import_path(old: Origin, new: Origin) -> bool:
    before, after = innermost(old.value), innermost(new.value)
    if before.__module__ != after.__module__:
        files = _file_of(before), _file_of(after)
    elif old.runner != new.runner and old.run is not None and new.run is not None:
        files = old.run.co_filename, new.run.co_filename  # It called a factory of another module.
    else:
        return False
    if not all(map(os.path.isfile, files)) or not Path(files[0]).samefile(files[1]):
        return False
    return _digest(old.value) == _digest(new.value)


def _file_of(value: Any) -> str:
    if hasattr(value, "__code__"):
        return str(value.__code__.co_filename)
    return getattr(sys.modules.get(value.__module__), "__file__", None) or ""


def _digest(value: Any) -> str:
    members = vars(value).values() if isinstance(value, type) else [value]
    return fingerprint((each for each in members if callable(each)), reads_globals=False)
