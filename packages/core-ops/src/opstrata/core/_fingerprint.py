"""A digest of functions, which changes when their code does."""

import functools
import hashlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def fingerprint(values: Iterable[Any], *, reads_globals: bool = True) -> str:
    """A digest, equal in every process, of functions and of the constants that they capture.

    With `reads_globals` it covers the helpers and the constants of their modules too.
    """
    parts = _Describer(reads_globals).describe(tuple(values))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


class _Describer:
    """Turns values, and the code and constants that functions use, into text to be hashed."""

    def __init__(self, reads_globals: bool) -> None:
        self._reads_globals = reads_globals
        self._seen: set[int] = set()

    def describe(self, value: Any) -> Iterator[str]:
        if isinstance(value, _VALUES):
            yield repr(value)
        elif isinstance(value, frozenset):
            yield from sorted(repr(member) for member in value if isinstance(member, _VALUES))
        elif isinstance(value, tuple):
            for member in value:
                yield from self.describe(member)
        elif isinstance(value, types.CodeType):
            yield from self.describe((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, functools.partial):
            yield from self.describe((value.func, value.args, tuple(value.keywords.items())))
        elif isinstance(value, types.FunctionType | types.MethodType):
            if id(value) not in self._seen:
                self._seen.add(id(value))
                yield from self.describe(tuple(self._used_by(value)))

    def _used_by(self, function: Any) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        code = getattr(function, "__code__", None)
        if (function.__module__ or "").startswith(("torch.", "opstrata.core.")):
            return
        if code is None or code.co_filename.startswith("<opstrata"):
            return
        yield code, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
        names = list(_names(code)) if self._reads_globals else []
        for found in map(function.__globals__.get, names):
            yield found
            if isinstance(found, types.ModuleType) and found is not torch:
                yield from map(vars(found).get, names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
