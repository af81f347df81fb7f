"""Where a function or a class came from, and what a second one under its name should do."""

import enum
import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opstrata.core._registry.fingerprint import VALUES, fingerprint, parts_of
from opstrata.core._schema.inference import innermost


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

    @property
    def written(self) -> Any:
        return innermost(self.value)

    @property
    def file(self) -> str:
        if hasattr(self.written, "__code__"):
            return str(self.written.__code__.co_filename)
        return getattr(sys.modules.get(self.written.__module__), "__file__", None) or ""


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
    if _is_reload(old, new):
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
    if isinstance(first, (*VALUES, frozenset, types.MethodType)):
        return bool(first == second)
    if isinstance(first, types.FunctionType):
        if first.__code__ is not second.__code__ or first.__globals__ is not second.__globals__:
            return False
    elif not isinstance(first, tuple | functools.partial):
        return False
    own, other = parts_of(first), parts_of(second)
    return len(own) == len(other) and all(
        are_same(one, two, depth - 1) for one, two in zip(own, other, strict=True)
    )


def _is_reload(old: Origin, new: Origin) -> bool:
    before, after = old.written, new.written
    if (before.__module__, before.__qualname__) != (after.__module__, after.__qualname__):
        return False
    # A notebook's cells share their globals. Two files may be loaded under one name, and do not.
    shares_globals = getattr(before, "__globals__", None) is getattr(after, "__globals__", None)
    if not shares_globals and _are_one_file(old.file, new.file) is False:
        return False
    is_loaded_again = any(one is not other for one, other in zip(old.load, new.load, strict=True))
    has_run_again = old.runner == new.runner and old.run is not new.run
    return is_loaded_again or has_run_again


def _is_other_import_path(old: Origin, new: Origin) -> bool:
    if old.written.__qualname__ != new.written.__qualname__:
        return False
    if old.written.__module__ != new.written.__module__:
        files = old.file, new.file
    elif old.runner != new.runner and old.run is not None and new.run is not None:
        files = old.run.co_filename, new.run.co_filename  # It called a factory of another module.
    else:
        return False
    return bool(_are_one_file(*files)) and _digest(old.value) == _digest(new.value)


def _are_one_file(first: str, second: str) -> bool | None:
    """None if either is no file."""
    if Path(first).is_file() and Path(second).is_file():
        return Path(first).samefile(second)
    return None


def _digest(value: Any) -> str:
    members = vars(value).values() if isinstance(value, type) else [value]
    return fingerprint((each for each in members if callable(each)), reads_globals=False)
