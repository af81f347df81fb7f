"""A module with one forward method for each platform."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, overload

from torch import nn

from opstrata.core._enabling import current_choice
from opstrata.core._origin import Origin, Repeat, origin_of, repeat_of
from opstrata.core._spelling import warn_of_typos
from opstrata.platforms import get_platform

C = TypeVar("C", bound=type["CustomOp"])

_origins: dict[tuple[int, str], Origin] = {}  # By a registry's id, and a name in it.


@dataclass(frozen=True)
class _Binding:
    """The method to run. Copies keep it; a pickle drops it, since it may travel to other hardware.

    It holds a name and not a bound method, which would be a reference cycle and would make a
    copied module run with the original's state.
    """

    name: str | None
    function: Callable[..., Any] | None = None  # For a target that is no method of the module.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Binding":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class CustomOp(nn.Module):
    """Runs `forward_<kind>` for the platform it was built on, and otherwise `forward_native`.

    hip falls back to `forward_cuda` first. A disabled op always runs `forward_native`.
    """

    name: ClassVar[str]
    op_registry: ClassVar[dict[str, type["CustomOp"]]] = {}
    op_registry_oot: ClassVar[dict[str, type["CustomOp"]]] = {}

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        for key in (cls.__name__, vars(cls).get("name", "")):
            replacement = cls.op_registry_oot.get(key)
            if replacement is not None and issubclass(replacement, cls):
                return super().__new__(replacement)
        return super().__new__(cls)

    def __init__(self, *, enforce_enable: bool = False) -> None:
        super().__init__()
        self._enforce_enable = enforce_enable
        self._forward_method = self.dispatch_forward()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding
        method: Any = binding.function if binding.name is None else getattr(self, binding.name)
        return method(*args, **kwargs)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        kind = get_platform().kind
        missing = f"neither forward_{kind} nor" if self._is_on() else "been disabled, and has no"
        raise NotImplementedError(
            f"{type(self).__name__} has nothing to run on {kind}: it has {missing} forward_native"
        )

    def forward_cuda(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_native(*args, **kwargs)

    def forward_hip(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward_cuda(*args, **kwargs)

    forward_xpu = forward_npu = forward_musa = forward_tpu = forward_cuda
    forward_mps = forward_cpu = forward_oot = forward_cuda

    def dispatch_forward(self) -> Callable[..., Any]:
        """The method that suits the current platform and configuration."""
        kind = get_platform().kind
        kinds = [kind, "cuda"] if kind == "hip" else [kind]
        for name in (f"forward_{kind}" for kind in kinds if self._is_on()):
            if getattr(type(self), name) is not getattr(CustomOp, name):
                return getattr(self, name)  # type: ignore[no-any-return]
        return self.forward_native

    @classmethod
    def enabled(cls) -> bool:
        choice = current_choice()
        warn_of_typos("the custom op configuration", choice.by_name, cls.op_registry)
        return choice.by_name.get(getattr(cls, "name", ""), cls.default_on())

    @staticmethod
    def default_on() -> bool:
        return current_choice().default_on

    @classmethod
    def register(cls, name: str) -> Callable[[C], C]:
        """Name the decorated class, for `op_registry` and for enabling and disabling."""
        if not isinstance(name, str) or not name:
            raise TypeError('CustomOp.register needs a name, as in @CustomOp.register("rms_norm")')

        def decorate(subclass: C) -> C:
            _enter(cls.op_registry, name, subclass)
            subclass.name = name
            return subclass

        return decorate

    @overload
    @classmethod
    def register_oot(cls, subclass: C, name: str | None = None) -> C: ...
    @overload
    @classmethod
    def register_oot(cls, *, name: str | None = None) -> Callable[[C], C]: ...
    @classmethod
    def register_oot(cls, subclass: Any = None, name: str | None = None) -> Any:
        """Build the decorated subclass wherever the class it replaces is asked for.

        `name` is that class's own name or its registered one; by default, the class this is
        called on.
        """

        def decorate(replacement: C) -> C:
            key = name or cls.__name__
            bases = [b for b in replacement.__mro__[1:] if b is not CustomOp]
            if not any(key in (base.__name__, vars(base).get("name")) for base in bases):
                raise ValueError(
                    f"{replacement.__name__} cannot replace {key!r}: name= must be the class name "
                    "or registered name of one of its base classes"
                )
            _enter(cls.op_registry_oot, key, replacement)
            return replacement

        return decorate if subclass is None else decorate(subclass)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Bypasses `__new__`: a copy has its original's class, whatever has replaced that since.
        return _blank, (type(self),), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if state["_binding"] is None:
            self._forward_method = self.dispatch_forward()

    def _is_on(self) -> bool:
        return self._enforce_enable or self.enabled()

    @property
    def _forward_method(self) -> Any:
        """Engines' subclasses read and assign this name."""
        name = self._binding.name
        return self._binding.function if name is None else getattr(self, name)

    @_forward_method.setter
    def _forward_method(self, method: Callable[..., Any]) -> None:
        function = getattr(method, "__func__", None) if _is_bound(method, self) else None
        names = (n for c in type(self).__mro__ for n, v in vars(c).items() if v is function)
        name = next((n for n in names if function and getattr(self, n) == method), None)
        self._binding = _Binding(name, None if name else method)


def _is_bound(method: Any, module: CustomOp) -> bool:
    return getattr(method, "__self__", None) is module


def _blank(cls: type[CustomOp]) -> CustomOp:
    return object.__new__(cls)


def _enter(registry: dict[str, type[CustomOp]], name: str, cls: type[CustomOp]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, CustomOp)):
        raise TypeError(f"{name!r} must be registered for a subclass of CustomOp, not {cls!r}")
    origin, key = origin_of(cls), (id(registry), name)
    if name in registry:
        # An engine may have written to the registry itself.
        known = _origins.get(key)
        old = known if known and known.value is registry[name] else origin_of(registry[name])
        if repeat_of(repr(name), old, origin) == Repeat.OTHER_IMPORT_PATH:
            return
    registry[name], _origins[key] = cls, origin
