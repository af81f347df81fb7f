"""Everything that a forward reads by name, so that a later change to any of it is noticed.

A replacement is right only while the code and the settings are those that were probed. The private
names of `nn.Module` are used because torch has no public way to ask about hooks, and because its
attribute lookup costs microseconds.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from opstrata.kernels._transformers._replacement import NotReplaceableError

_CONSTANTS = (bool, int, float, str, tuple, type(None), torch.dtype, BuiltinFunctionType, type)
# A model's code calls these as well as its own package. `kernels` wraps transformers' functions.
_LIBRARIES = ("torch", "transformers", "kernels")
# `kernels` gives a module its own wrapper of each function that a kernel from the Hub may replace,
# and a context variable sends the function's calls there.
_HUB_FUNCTIONS = "_kernel_funcs"


@dataclass(frozen=True)
class Settings:
    """A module's attributes, and the class and settings of each child that is no longer called.

    It holds values and no module, so that all the layers of a model share one patched class.
    `unset` are the names that the code may find to be None or missing, such as an optional bias.
    """

    attributes: tuple[tuple[str, Any], ...] = ()
    children: tuple[tuple[str, type, "Settings"], ...] = ()
    unset: tuple[str, ...] = ()

    def hold_for(self, module: nn.Module) -> bool:
        """Whether `module` has these settings, and no hook waits for one of those children."""
        own = module.__dict__
        if _HUB_FUNCTIONS in own and has_hub_function(module):
            return False
        for name, value in self.attributes:
            found = own.get(name)
            if found is not value and _comparable(found) != value:
                return False
        for name in self.unset:
            if _is_set(module, name):
                return False
        for name, kind, settings in self.children:
            child = module._modules.get(name)
            if child is None or type(child) is not kind or is_hooked(child) or has_global_hooks():
                return False
            if not settings.hold_for(child):
                return False
        return True


class Bindings:
    """The names in classes and Python modules that some code of the class `stock` relies on."""

    def __init__(self, stock: type) -> None:
        self._packages = {*_LIBRARIES, *(_package(each.__module__) for each in stock.__mro__)}
        self._bound: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._followed: set[FunctionType] = set()

    def key(self) -> tuple[Any, ...]:
        """Equal for two of these only if the same names are bound to the same objects."""
        return tuple((where, id(value)) for where, (_, _, value) in self._bound.items())

    def checker(self) -> Callable[[], bool]:
        """A function that tells whether every name is still bound to the same object."""
        bound = tuple(self._bound.values())

        def unchanged() -> bool:
            for namespace, name, value in bound:  # noqa: SIM110 (all() takes twice as long)
                if namespace.get(name) is not value:
                    return False
            return True

        def answer(name: str) -> bool:
            if name != "is_unchanged":
                raise AttributeError(name)
            return unchanged()

        # Traced, `unchanged` would make Dynamo guard on the whole of each namespace. A Python
        # module's attribute it does not trace, and yet reads again before each compiled call.
        code: Any = ModuleType("bindings")
        code.__getattr__ = answer
        return lambda: code.is_unchanged if torch.compiler.is_compiling() else unchanged()

    def add_global(self, scope: Mapping[str, Any], name: str) -> Any:
        """Rely on a global of a Python module, and return its value."""
        self._bound[id(scope), name] = scope, name, scope[name]
        return scope[name]

    def add_member(self, kind: type, name: str) -> Any:
        """Rely on a class's member, and on no class before its owner overriding it. Returns it."""
        for owner in kind.__mro__:
            members = vars(owner)
            self._bound[id(owner), name] = members, name, members.get(name)
            if name in members:
                return members[name]
        return None

    def require_original(self, function: Any, label: str) -> None:
        """Raise NotReplaceableError if `function`, or one that it wraps, is from other code."""
        while function is not None:
            if not isinstance(function, FunctionType):
                raise NotReplaceableError(f"{label} has been replaced by a {_name_of(function)}")
            origin = str(function.__globals__.get("__name__"))
            if _package(origin) not in self._packages and not _is_standard(origin):
                raise NotReplaceableError(f"{label} has been replaced by code from {origin}")
            function = getattr(function, "__wrapped__", None)

    def follow_module(self, module: nn.Module, kind: type, called: Collection[str]) -> Settings:
        """Rely on all that the forward of `module`, of class `kind`, can reach.

        `called` are the children that the replacement calls too, which may therefore change.
        Raises NotReplaceableError for replaced code, and for state whose changes cannot be seen.
        """
        attributes, children, unset = {}, [], []
        pending, seen, strings = ["forward"], set(called), set()
        while pending:
            name = pending.pop()
            if name in seen or module._parameters.get(name) is not None:
                continue
            seen.add(name)
            if name != "forward" and callable(getattr(nn.Module, name, None)):
                continue  # Such as `to` and `float`, which the code calls on a tensor.
            label = f"{kind.__name__}.{name}"
            if name in module._modules:
                children.append((name, *self._follow_child(module._modules[name], name)))
            elif not _is_set(module, name) and not hasattr(kind, name):
                unset.append(name)
            else:
                attributes[name] = value = _comparable(vars(module).get(name))
                if name not in vars(module):
                    value = self.add_member(kind, name)
                    value = getattr(value, "__func__", value)  # That of a static method.
                elif hasattr(kind, name) and callable(value):
                    raise NotReplaceableError(f"{label} has been replaced on this instance")
                if isinstance(value, FunctionType):
                    self._follow_function(value, label)
                    for code in _code_with_wrapped(value):
                        pending += names_in(code)
                        strings.update(_strings_in(code))
                else:
                    self.follow(value, label)
        # Most of them are a tensor's methods. Only `getattr` can read one that the module lacks.
        unset = [name for name in unset if hasattr(module, name) or name in strings]
        for name in unset:
            self.add_member(kind, name)
        return Settings(tuple(attributes.items()), tuple(children), tuple(unset))

    def follow(self, value: Any, label: str, names: Iterable[str] = ()) -> None:
        """Rely on all that can be reached through `value` by code that uses `names`.

        Raises NotReplaceableError as `follow_module` does.
        """
        if isinstance(value, ModuleType):
            scope = vars(value)
            for name in names:
                if name in scope and (id(scope), name) not in self._bound:
                    self.follow(self.add_global(scope, name), f"{value.__name__}.{name}", names)
        elif isinstance(value, FunctionType):
            self.require_original(value, label)
            origin = value.__globals__["__name__"]
            if _package(origin) != "torch" and not _is_standard(origin):
                self._follow_function(value, label)
        elif isinstance(value, nn.Module):  # A function, as `kernels` wraps one.
            self._follow_child(value, label)
            self._bound[id(value), "forward"] = vars(value), "forward", None
        elif isinstance(value, tuple):
            for member in value:
                self.follow(member, label)
        elif not isinstance(value, _CONSTANTS) and not _is_hub_routing(value):
            raise NotReplaceableError(
                f"it uses {label}, a {_name_of(value)} whose changes could not be noticed"
            )

    def _follow_child(self, child: Any, name: str) -> tuple[type, Settings]:
        if child is None:
            raise NotReplaceableError(f"its {name} is None")
        if is_hooked(child):
            raise NotReplaceableError(f"its {name} has a hook, which would no longer run")
        if [*child.parameters(), *child.buffers()]:
            raise NotReplaceableError(f"its {name} has weights, which the op would not use")
        kind = type(child)
        if "forward" in vars(kind) and _package(kind.__module__) not in self._packages:
            raise NotReplaceableError(f"its {name} is a {kind.__name__}, from another package")
        return kind, self.follow_module(child, kind, ())

    def _follow_function(self, function: FunctionType, label: str) -> None:
        if function in self._followed:
            return
        self._followed.add(function)
        self.require_original(function, label)
        scope, names = function.__globals__, names_in(function.__code__)
        for name in names:
            if name in scope:
                self.follow(self.add_global(scope, name), name, names)
        for cell in function.__closure__ or ():
            self.follow(cell.cell_contents, label, names)


def names_in(code: CodeType) -> list[str]:
    """Each global and attribute that the code names, and each string that `getattr` might get."""
    names = [name for each in _code_with_nested(code) for name in each.co_names]
    return names + _strings_in(code)


def is_hooked(module: nn.Module) -> bool:
    """Whether a hook is registered on this very module."""
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_hub_function(module: nn.Module) -> bool:
    """Whether `kernelize`, or a hook, has changed a function for this module alone."""
    for wrapper in module.__dict__.get(_HUB_FUNCTIONS, {}).values():
        if is_hooked(wrapper):
            return True
        own = wrapper.__dict__.get("forward")  # With no kernel to load, it is the class's, bound.
        if own is not None and getattr(own, "__func__", None) is not type(wrapper).forward:
            return True
    return False


def _is_hub_routing(value: Any) -> bool:
    """The context variable of `kernels`, whose effect `has_hub_function` sees."""
    is_from_kernels = _package(type(value).__module__) == "kernels"
    return is_from_kernels and _name_of(value) == "CompileableContextVar"


def has_global_hooks() -> bool:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return bool(torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)


def _is_set(module: nn.Module, name: str) -> bool:
    """Whether the instance holds anything but None under this name."""
    if module.__dict__.get(name) is not None or module._parameters.get(name) is not None:
        return True
    return module._buffers.get(name) is not None or module._modules.get(name) is not None


def _strings_in(code: CodeType) -> list[str]:
    constants = [constant for each in _code_with_nested(code) for constant in each.co_consts]
    return [each for each in constants if isinstance(each, str) and each.isidentifier()]


def _code_with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_with_nested(constant)


def _code_with_wrapped(function: Any) -> Iterator[CodeType]:
    while function is not None:
        yield function.__code__
        function = getattr(function, "__wrapped__", None)


def _comparable(value: Any) -> Any:
    """An attribute in a form that is equal from one instance to the next."""
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, torch.Tensor):  # Its != would give a tensor.
        return [value]
    return value


def _name_of(value: Any) -> str:
    return type(value).__name__


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _is_standard(module_name: str) -> bool:
    return _package(module_name) in sys.stdlib_module_names
