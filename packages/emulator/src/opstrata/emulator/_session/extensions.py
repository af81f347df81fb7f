"""Stand-ins for a project's CUDA extensions, which import but cannot be called."""

import ast
import importlib.abc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from opstrata.emulator._base.imports import finding
from opstrata.emulator._base.patching import patched
from opstrata.emulator._device import torch_private
from opstrata.emulator._runtime.session import unsupported

_OPS = "torch.ops."
# The ops that have been defined as stand-ins, as "namespace::name".
_stand_in_ops: set[str] = set()
# What the user has said that some functions return, by their full names.
_answers: dict[str, Any] = {}


def is_stand_in(op: Any) -> bool:
    return torch_private.name_of(op) in _stand_in_ops


def call_stand_in(op: Any) -> Any:
    return _answer(_OPS + torch_private.name_of(op).replace("::", "."))


def _answer(function: str) -> Any:
    if function not in _answers:
        raise unsupported(f"{function} is in a CUDA extension")
    return _answers[function]


@contextmanager
def standing_in(entries: Iterable[str]) -> Iterator[None]:
    """Each entry is a module, or "torch.ops.NAMESPACE" for the ops that a module would register.

    A module `package._C` also stands for the namespace `_C`. An entry "OWNER.FUNCTION=LITERAL"
    stands in for the owner, and has that one function return the value.
    """
    names, answers = [], {}
    for entry in entries:
        name, _, value = entry.partition("=")
        names.append(name.rpartition(".")[0] if value else name)
        if value:
            answers[name] = ast.literal_eval(value)
    modules = [name for name in names if not name.startswith(_OPS)]
    with ExitStack() as stack:
        stack.enter_context(patched([(sys.modules[__name__], "_answers", _answers | answers)]))
        if modules:
            stack.enter_context(finding(_Finder(modules)))
            stack.callback(_unload, modules)
        if names:
            stack.enter_context(_defining_on_demand({name.rpartition(".")[2] for name in names}))
        yield


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def function(*args: Any, **kwargs: Any) -> Any:
            return _answer(f"{self.__name__}.{name}")

        return function


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return (
            ModuleSpec(fullname, self, is_package=True) if _is_in(fullname, self._names) else None
        )

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""


def _is_in(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def _unload(packages: Sequence[str]) -> None:
    for name, module in list(sys.modules.items()):
        if isinstance(module, _Module) and _is_in(name, packages):
            del sys.modules[name]
            parent, _, attribute = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(attribute, None)


@contextmanager
def _defining_on_demand(namespaces: set[str]) -> Iterator[None]:
    """A real definition, though an empty one, so that the project can register a fake for it."""
    look_up = torch_private.OpNamespace.__getattr__
    libraries: dict[str, torch.library.Library] = {}

    def look_up_or_define(namespace: Any, name: str) -> Any:
        try:
            return look_up(namespace, name)
        except AttributeError:
            # `Library.define` looks an op up before it defines it.
            is_being_defined = sys._getframe(1).f_globals.get("__name__") == "torch.library"
            if namespace.name not in namespaces or name.startswith("__") or is_being_defined:
                raise
        library = libraries[f"{namespace.name}::{name}"] = torch.library.Library(
            namespace.name, "FRAGMENT"
        )
        library.define(f"{name}() -> ()")
        _stand_in_ops.add(f"{namespace.name}::{name}")
        return look_up(namespace, name)

    try:
        with patched([(torch_private.OpNamespace, "__getattr__", look_up_or_define)]):
            yield
    finally:
        for name, library in libraries.items():
            _stand_in_ops.discard(name)
            torch_private.release(library)
