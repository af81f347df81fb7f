"""A module with one forward method for each platform."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import nn

from opstrata.core._engines.compile_native import DynamicDims, call_compiled, checked_dynamic_dims
from opstrata.core._engines.enabling import current_config
from opstrata.core._engines.unselectable import warn_of_unselectable_methods
from opstrata.core._registry.origin import Origin, Repeat, origin_of, repeat_of
from opstrata.core._schema.names import warn_of_typos
from opstrata.platforms import get_platform

C = TypeVar("C", bound=type["CustomOp"])

_origins: dict[tuple[int, str], Origin] = {}  # By a registry's id, and a name in it.
_inspected: weakref.WeakSet[type] = weakref.WeakSet()  # For methods that cannot be selected.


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
    The first module of a class warns of any `forward_*` method that can never be selected.

    Args:
        enforce_enable: Run the platform's method even if the configuration disables the op.
        compile_native: If the op is disabled, run `forward_native` through `torch.compile`.
            That is for a module that the model's own compilation cannot see, as inside an op.

    Attributes:
        is_torch_compile: Whether it is between `enter_torch_compile` and `leave_torch_compile`.
    """

    name: ClassVar[str]
    op_registry: ClassVar[dict[str, type["CustomOp"]]] = {}
    op_registry_oot: ClassVar[dict[str, type["CustomOp"]]] = {}
    is_torch_compile: bool = False
    _binding: _Binding
    _compile_native: bool = False
    _dynamic_dims: ClassVar[DynamicDims | None] = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        for key in (cls.__name__, vars(cls).get("name", "")):
            replacement = cls.op_registry_oot.get(key)
            if replacement is not None and issubclass(replacement, cls):
                return super().__new__(replacement)
        return super().__new__(cls)

    def __init__(self, *, enforce_enable: bool = False, compile_native: bool = False) -> None:
        super().__init__()
        # A class with a `dispatch_forward` of its own may select anything.
        cls = type(self)
        if cls not in _inspected and cls.dispatch_forward is CustomOp.dispatch_forward:
            warn_of_unselectable_methods(cls, CustomOp)
            _inspected.add(cls)
        self._compile_native = compile_native
        self._enforce_enable = enforce_enable
        self._forward_method = self.dispatch_forward()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding
        method: Any = binding.function if binding.name is None else getattr(self, binding.name)
        return method(*args, **kwargs)

    def forward_native(self, *args: Any, **kwargs: Any) -> Any:
        """The computation in plain torch. Unless a subclass writes it: NotImplementedError."""
        kind = get_platform().kind
        missing = f"neither forward_{kind} nor" if self._is_on() else "been disabled, and has no"
        raise NotImplementedError(
            f"{type(self).__name__} has nothing to run on {kind}: it has {missing} forward_native"
        )

    def forward_cuda(self, *args: Any, **kwargs: Any) -> Any:
        """A platform's own method, by default `forward_native`. Each other kind has one like it."""
        return self.forward_native(*args, **kwargs)

    def forward_hip(self, *args: Any, **kwargs: Any) -> Any:
        """The method for AMD's GPUs, by default `forward_cuda`."""
        return self.forward_cuda(*args, **kwargs)

    forward_xpu = forward_npu = forward_musa = forward_tpu = forward_cuda
    forward_mps = forward_cpu = forward_oot = forward_cuda

    def dispatch_forward(self) -> Callable[..., Any]:
        """The method that suits the current platform and configuration."""
        if not self._is_on():
            return self._forward_compiled if self._compile_native else self.forward_native
        kind = get_platform().kind
        kinds = [kind, "cuda"] if kind == "hip" else [kind]
        for name in (f"forward_{kind}" for kind in kinds):
            if getattr(type(self), name) is not getattr(CustomOp, name):
                return getattr(self, name)  # type: ignore[no-any-return]
        return self.forward_native

    def enter_torch_compile(self, num_tokens: int) -> None:
        """Run `forward_native` until `leave_torch_compile`, so that a compiler can trace it.

        A second call before that does nothing, since layers may share a module.

        Args:
            num_tokens: The size of the batch to be compiled. A subclass may choose by it, in
                `_torch_compile_forward(num_tokens)`, which returns the method to run, or None
                to keep the present one.
        """
        if self.is_torch_compile:
            return
        method = self._torch_compile_forward(num_tokens=num_tokens)
        self._usual_binding, self._compiled_tokens = self._binding, num_tokens
        if method is not None:
            self._forward_method = method
        self.is_torch_compile = True

    def leave_torch_compile(self) -> None:
        """Return to the method that ran before `enter_torch_compile`, if that was called."""
        if self.is_torch_compile:
            self._binding = self._usual_binding
            self.is_torch_compile = False

    @classmethod
    def enabled(cls) -> bool:
        """Whether the configuration lets this class run its platform's method."""
        _, by_name = current_config()
        warn_of_typos("the custom op configuration", by_name, cls.op_registry)
        return by_name.get(getattr(cls, "name", ""), cls.default_on())

    @staticmethod
    def default_on() -> bool:
        """Whether a class that the configuration does not name is enabled."""
        is_on, _ = current_config()
        return is_on

    @classmethod
    def register(
        cls, name: str, dynamic_arg_dims: Mapping[str, int | Sequence[int]] | None = None
    ) -> Callable[[C], C]:
        """Name the decorated class, for `op_registry` and for enabling and disabling.

        Args:
            name: What the configuration calls the class.
            dynamic_arg_dims: For `compile_native`: the dimensions whose size varies, by parameter
                of `forward_native`, as in `{"x": 0}`. The code is specialised to every other
                size. With None, all sizes may vary.

        Raises:
            TypeError: An argument is malformed, or the class is no `CustomOp`.
            ValueError: The name is taken, or `forward_native` has no such parameter.
        """
        if not isinstance(name, str) or not name:
            raise TypeError('CustomOp.register needs a name, as in @CustomOp.register("rms_norm")')

        def decorate(subclass: C) -> C:
            _require_custom_op(name, subclass)
            dims = None
            if dynamic_arg_dims is not None:
                dims = checked_dynamic_dims(name, subclass.forward_native, dynamic_arg_dims)
            _enter(cls.op_registry, name, subclass)
            subclass.name, subclass._dynamic_dims = name, dims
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

        Args:
            subclass: The replacement. Without it, this returns a decorator.
            name: The replaced class's own name or its registered one. By default, the name of
                the class that this is called on.

        Raises:
            ValueError: If no base class has that name, or another class replaces it already.
            TypeError: If the subclass is no `CustomOp`.
        """

        def decorate(replacement: C) -> C:
            key = name or cls.__name__
            bases = [b for b in replacement.__mro__[1:] if b is not CustomOp]
            if not any(key in (base.__name__, vars(base).get("name")) for base in bases):
                raise ValueError(
                    f"{replacement.__name__} cannot replace {key!r}: name= must be the class name "
                    "or registered name of one of its base classes"
                )
            _require_custom_op(key, replacement)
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
            if self.is_torch_compile:
                self.is_torch_compile = False
                self.enter_torch_compile(self._compiled_tokens)

    def _torch_compile_forward(self, num_tokens: int) -> Callable[..., Any] | None:
        """SGLang's subclasses override this name."""
        return self.forward_native

    def _forward_compiled(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.forward_native(*args, **kwargs)  # The caller's graph takes it in.
        return call_compiled(self.forward_native, self._dynamic_dims, args, kwargs)

    def _is_on(self) -> bool:
        return self._enforce_enable or self.enabled()

    @property
    def _forward_method(self) -> Any:
        """Engines' subclasses read and assign this name."""
        name = self._binding.name
        return self._binding.function if name is None else getattr(self, name)

    @_forward_method.setter
    def _forward_method(self, method: Callable[..., Any]) -> None:
        name = _method_name(method, self)
        self._binding = _Binding(name, None if name else method)


def _method_name(method: Any, module: CustomOp) -> str | None:
    """The attribute of the module that gives this bound method, if one does."""
    function = getattr(method, "__func__", None)
    if function is None or getattr(method, "__self__", None) is not module:
        return None
    for cls in type(module).__mro__:
        for name, member in vars(cls).items():
            if member is function and getattr(module, name) == method:
                return name
    return None


def _blank(cls: type[CustomOp]) -> CustomOp:
    return object.__new__(cls)


def _require_custom_op(name: str, cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, CustomOp)):
        raise TypeError(f"{name!r} must be registered for a subclass of CustomOp, not {cls!r}")


def _enter(registry: dict[str, type[CustomOp]], name: str, cls: type[CustomOp]) -> None:
    origin, key = origin_of(cls), (id(registry), name)
    if name in registry:
        # An engine may have written to the registry itself.
        known = _origins.get(key)
        old = known if known and known.value is registry[name] else origin_of(registry[name])
        if repeat_of(repr(name), old, origin) == Repeat.OTHER_IMPORT_PATH:
            return
    registry[name], _origins[key] = cls, origin
