"""Stand-ins for a project's CUDA extensions, which import but cannot be called."""

import ast
import functools
import importlib.abc
import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from opstrata.emulator._base.imports import finding
from opstrata.emulator._base.patching import patched
from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._session.extension_ops import defining_on_demand

_OPS = "torch.ops."
# What the user has said that some functions return, by their full names.
_answers: dict[str, Any] = {}


@contextmanager
def standing_in(entries: Sequence[str]) -> Iterator[None]:
    """Each entry is a module, or "torch.ops.NAMESPACE" for the ops that a module would register.

    A module `package._C` also stands for the namespace `_C`. An entry "OWNER.FUNCTION=LITERAL"
    stands in for the owner, and has that one function return the value.
    """
    answers = {}
    for entry in entries:
        name, _, value = entry.partition("=")
        if value:
            answers[name] = ast.literal_eval(value)
    namespaces = {_owner_of(entry).rpartition(".")[2] for entry in entries}
    with ExitStack() as stack:
        stack.enter_context(patched([(sys.modules[__name__], "_answers", _answers | answers)]))
        if modules := modules_in(entries):
            stack.enter_context(finding(_Finder(modules)))
            stack.callback(_unload, modules)
        if namespaces:
            stack.enter_context(defining_on_demand(namespaces, _answer))
        yield


def modules_in(entries: Sequence[str]) -> list[str]:
    """The modules that these entries stand in for."""
    return [owner for owner in map(_owner_of, entries) if not owner.startswith(_OPS)]


def _owner_of(entry: str) -> str:
    name, _, value = entry.partition("=")
    return name.rpartition(".")[0] if value else name


def is_in(module: str, packages: Sequence[str]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def _answer(function: str) -> Any:
    if function not in _answers:
        _refuse(function)
    return _answers[function]


def _refuse(name: str) -> NoReturn:
    raise unsupported(f"{name} is in a CUDA extension")


class _Member:
    """Anything in a stand-in module: a function, a constant or a class. It can only be named."""

    def __init__(self, full_name: str) -> None:
        self.__qualname__ = full_name
        self.__name__ = full_name.rpartition(".")[2]

    def __repr__(self) -> str:
        return f"<stand-in for {self.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _member, (self.__qualname__,)

    def __getattr__(self, name: str) -> "_Member":
        if name.startswith("__"):
            raise AttributeError(name)
        return _member(f"{self.__qualname__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _answer(self.__qualname__)

    def _needs_value(self, *args: Any) -> NoReturn:
        _refuse(self.__qualname__)

    __iter__ = __len__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_value
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _needs_value
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _needs_value

    def __bool__(self) -> bool:
        """As a function is, since a project tests one to see whether the import worked."""
        return True

    # The rest let it serve as a type: in annotations, among base classes and in isinstance.

    def __getitem__(self, parameters: Any) -> "_Member":
        return self

    def __or__(self, other: Any) -> Any:
        return typing.Union[self, other]  # noqa: UP007

    def __ror__(self, other: Any) -> Any:
        return typing.Union[other, self]  # noqa: UP007

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (_base_class(self.__qualname__),)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, _base_class(self.__qualname__))

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, _base_class(self.__qualname__))


@functools.cache
def _member(full_name: str) -> _Member:
    """One object for each name, so that a constant equals itself."""
    return _Member(full_name)


@functools.cache
def _base_class(full_name: str) -> type:
    def refuse(self: object, *args: Any, **kwargs: Any) -> None:
        _refuse(full_name)

    return type(full_name.rpartition(".")[2], (), {"__init__": refuse})


class _Module(ModuleType):
    def __getattr__(self, name: str) -> _Member:
        full_name = f"{self.__name__}.{name}"
        is_absent = full_name in sys.modules and sys.modules[full_name] is None
        if name.startswith("__") or is_absent:
            raise AttributeError(name)
        return _member(full_name)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if is_in(fullname, self._names) else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """It has no code."""


def _unload(packages: Sequence[str]) -> None:
    for name, module in list(sys.modules.items()):
        if isinstance(module, _Module) and is_in(name, packages):
            del sys.modules[name]
            parent, _, attribute = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(attribute, None)
