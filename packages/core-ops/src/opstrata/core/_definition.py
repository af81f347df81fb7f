"""One op as torch knows it, and the table of them all."""

import functools
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.library import Library

from opstrata.core import _autocast, _autograd, _codegen, _compile_cache, _results, _torch
from opstrata.core._origin import fingerprint, place, replaces
from opstrata.core._schema import Schema
from opstrata.core._shortcut import Shortcut, stand_ins
from opstrata.platforms import on_platform_change

Function = Callable[..., Any]
# Tried in order: the first whose test is None, or passes on the call's arguments, serves it.
Steps = tuple[tuple[Function | None, Function], ...]
# Stands between an op and its body: takes the definition, the arguments and a way to go on.
Watcher = Callable[["Definition", dict[str, Any], Callable[[], Any]], Any]

_ANY_BACKEND = "CompositeExplicitAutograd"
_MAX_PLANS = 256

lock = threading.RLock()
definitions: dict[str, "Definition"] = {}
watchers: list[Watcher] = []


@dataclass(frozen=True)
class Spec:
    """What an op's author gave."""

    function: Function
    schema: Schema
    fake: Function | None
    contiguous: bool = False
    selects: bool = False
    dispatch_key: str | None = None
    tags: tuple[torch.Tag, ...] = ()

    @property
    def as_torch_sees_it(self) -> tuple[Any, ...]:
        return str(self.schema), self.dispatch_key, self.tags, self.selects


class Switch:
    """A flag that Dynamo guards on."""

    on = False


def register(name: str, spec: Spec, *, eager: bool = True) -> "Definition":
    """Define an op, take its new body after a reload, or raise and leave all as it was."""
    with lock:
        definition = definitions.get(name)
        if definition is None:
            definition = Definition(name, spec, deferred=not eager)
            if eager:
                definition.define()
            definitions[name] = definition
        elif spec.selects != definition.spec.selects:
            raise ValueError(
                f"{name} is already registered by {place(definition.spec.function)}, and only one "
                f"of it and {place(spec.function)} is an @op; choose another name, or restart"
            )
        else:
            if replaces(name, definition.spec.function, spec.function):
                if spec.function is not definition.spec.function:
                    definition.drop_backward()
                definition.replace(spec)
            if eager:
                definition.define()
        return definition


def forget_plans() -> None:
    for definition in list(definitions.values()):
        definition.forget_plans()


on_platform_change(forget_plans)


class Definition:
    """Owns the op's `Library` for good, so neither a reload nor the collector can remove it."""

    def __init__(self, name: str, spec: Spec, *, deferred: bool) -> None:
        self.name = name
        self.namespace, self.op_name = name.split("::")
        self.spec = spec
        self.planner: Callable[[Mapping[str, Any]], Steps] = lambda arguments: ()
        self.backward: tuple[Function, Function | None] | None = None
        self.inlining = Switch()
        self._deferred = deferred
        self._library: Library | None = None
        self._autograd_library: Library | None = None
        self._traced = False
        self._unproven_fake = False

        def define() -> None:
            self.define()

        self._scope: dict[str, Any] = {
            **_codegen.CONSTANTS,
            "_op_getattr": getattr,
            "_op_wary": False,
            "_op_inlining": self.inlining,
            "_op_namespace": getattr(torch.ops, self.namespace),
            "_op_define": _torch.constant_under_dynamo(define),
            "_op_admit": self._admit,
            "_op_plan": self._plan,
            "_op_needs_grad": _autograd.needs_grad,
            "_op_without_backward": self._first_gradient,
            "_op_tensors_in": lambda values: list(_results.tensors_in(values)),
        }
        self.call, self._kernel = self._generate()

    @property
    def overload(self) -> _torch.OpOverload:
        self.define()
        return self._scope["_op_overload"]  # type: ignore[no-any-return]

    def define(self) -> None:
        """Make the op known to torch, if it is not yet."""
        if self._library is None:
            with lock:
                if self._library is None:
                    self._define()

    def replace(self, spec: Spec) -> None:
        previous = self.spec
        self._take(spec)
        if self._library is not None and spec.as_torch_sees_it != previous.as_torch_sees_it:
            stale, self.backward = self.overload, None
            self._undefine()
            try:
                self._define()
            except Exception:
                self._take(previous)
                self._define()
                raise
            finally:
                _torch.redirect(stale, self.overload)
        self._drop_compiled_code()

    def set_backward(self, backward: Function, setup_context: Function | None) -> None:
        library = Library(self.namespace, "FRAGMENT")
        self._drop_autograd()
        try:
            torch.library.register_autograd(
                self.name, backward, setup_context=setup_context, lib=library
            )
        except Exception:
            self.backward = None
            self._install_autograd()
            raise
        self._autograd_library, self.backward = library, (backward, setup_context)
        self._drop_compiled_code()

    def drop_backward(self) -> None:
        if self.backward is not None:
            self._drop_autograd()
            self.backward = None
            self._install_autograd()

    def forget_plans(self) -> None:
        """New tables and not cleared ones, so that a plan in the making lands in the old."""
        self._shortcut = Shortcut(self.name, self.spec.dispatch_key)
        body = self.watched(self.spec.function)
        self._scope.update(_op_table=self._shortcut, _op_plans={}, _op_body=body)

    def watched(self, function: Function) -> Function:
        """`function` behind the watchers; with none it is itself, so they cost nothing when off."""
        active = [*watchers, *[_prove_fake] * self._unproven_fake]
        if not active:
            return function

        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = self.spec.schema.bind(args, kwargs)
            proceed = functools.partial(function, *args, **kwargs)
            for watcher in active:
                proceed = functools.partial(watcher, self, arguments, proceed)
            return proceed()

        return run

    def differentiates_reference(self, arguments: Mapping[str, Any]) -> bool:
        return self.backward is None and _autograd.needs_grad(arguments.values())

    def expected(self, arguments: Mapping[str, Any]) -> Any:
        """What the fake says of this call."""
        with _torch.fake_mode() as mode, torch.no_grad():
            fakes = {k: _results.map_tensors(mode.from_tensor, v) for k, v in arguments.items()}
            return self.spec.schema.apply(self.overload, fakes)

    def _generate(self) -> tuple[Function, Function]:
        spec, schema = self.spec, self.spec.schema
        function, contiguous = spec.function, spec.contiguous
        numbered = enumerate(schema.parameters)
        floats = [p.name if p.keyword_only else i for i, p in numbered if p.type.name == "float"]

        def inline(*args: Any, **kwargs: Any) -> Any:
            # As the dispatcher would, since an int and a float promote differently.
            args = tuple(
                float(a) if i in floats and type(a) is int else a for i, a in enumerate(args)
            )
            kwargs = {
                k: float(a) if k in floats and type(a) is int else a for k, a in kwargs.items()
            }
            return _results.copied(
                _autocast.without_autocast(function, *args, **kwargs), contiguous
            )

        def settle(result: Any, inputs: Any) -> Any:
            self._scope["_op_wary"] |= spec.selects
            return _results.settle(self.name, schema, contiguous, result, inputs)

        self._scope.update(
            _op_inline=inline,
            _op_settle=settle,
            _op_absent=stand_ins(len(schema.tensors)),
        )
        self.forget_plans()
        style = {"selects": spec.selects, "contiguous": contiguous}
        call = _codegen.call_source(schema, self.op_name, deferred=self._deferred, **style)
        kernel = _codegen.kernel_source(schema, **style)
        return (
            _codegen.define(self.name, call, schema, self._scope),
            _codegen.define(self.name, kernel, schema, self._scope),
        )

    def _take(self, spec: Spec) -> None:
        """Change both functions in place, so that whoever holds one gets the new body."""
        self.spec = spec
        for held, new in zip((self.call, self._kernel), self._generate(), strict=True):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                setattr(held, part, getattr(new, part))
            _torch.forget_parameters(held)

    def _define(self) -> None:
        spec, library = self.spec, Library(self.namespace, "FRAGMENT")
        packet, _, overload = self.op_name.partition(".")
        if hasattr(getattr(self._scope["_op_namespace"], packet, None), overload or "default"):
            raise ValueError(
                f"{self.name} is already defined outside opstrata, so {place(spec.function)} "
                f"cannot have that name; choose another. {_where_defined(library, self)}"
            )
        try:
            # The schema goes last: until then no thread can reach the op.
            library.impl(self.op_name, self._kernel, spec.dispatch_key or _ANY_BACKEND)
            torch.library.register_fake(self.name, self._fake, lib=library)
            if spec.selects:
                self._install_autograd()
                for key in _autocast.KEYS.values():
                    library.impl(self.op_name, self._ignore_autocast, key)
            library.define(f"{self.op_name}{spec.schema}", tags=spec.tags)
        except Exception as error:
            _torch.release(library)
            self._drop_autograd()
            raise ValueError(f"torch refused {self.name}{spec.schema}: {error}") from None
        found = getattr(self._scope["_op_namespace"], packet)
        self._scope["_op_overload"] = getattr(found, overload or "default")
        self._library = library

    def _undefine(self) -> None:
        self._drop_autograd()
        if self._library is not None:
            _torch.release(self._library)
        self._library = None

    def _drop_compiled_code(self) -> None:
        if self._traced:
            self._traced = False
            torch.compiler.reset()

    def _admit(self, guarded: Sequence[Any], arguments: dict[str, Any]) -> None:
        self.define()
        self._shortcut.admit(guarded, lambda: self.planner(arguments))

    def _plan(self, key: tuple[Any, ...], arguments: dict[str, Any]) -> Steps:
        plans = self._scope["_op_plans"]
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        steps = plans[key] = self.planner(arguments)
        return steps

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        spec, arguments = self.spec, self.spec.schema.bind(args, kwargs)
        if spec.fake is None and spec.schema.results:
            raise RuntimeError(
                f"{self.name} returns a value but has no fake, so it cannot be traced. Register "
                "it with fake_impl=, or with out_shape= if its result is shaped like an argument"
            )
        if _autograd.needs_grad(arguments.values()):
            self._install_autograd()
        result = None if spec.fake is None else spec.schema.apply(spec.fake, arguments)
        if (context := _torch.tracing_context()) is not None:
            self._traced = self._scope["_op_wary"] = True
            _compile_cache.stamp(context, _describe_all, result)
            if spec.schema.results and not self._unproven_fake:
                self._unproven_fake = True
                self.forget_plans()
        return result

    def _install_autograd(self) -> bool:
        """False if the op's owner has registered a backward with torch directly."""
        with lock:
            if self._autograd_library is None:
                if self._library is not None and _torch.has_kernel(self.name, "Autograd"):
                    return False
                if not self.spec.selects:
                    _autograd.define_no_backward()
                self._autograd_library = Library(self.namespace, "FRAGMENT")
                self._autograd_library.impl(
                    self.op_name, self._differentiate, "Autograd", with_keyset=True
                )
                _torch.forget_routes(self._scope.get("_op_overload"))
            return True

    def _drop_autograd(self) -> None:
        if self._autograd_library is not None:
            _torch.release(self._autograd_library)
        self._autograd_library = None
        _torch.forget_routes(self._scope.get("_op_overload"))

    def _ignore_autocast(self, /, *args: Any, **kwargs: Any) -> Any:
        return _autocast.without_autocast(self.overload, *args, **kwargs)

    def _first_gradient(self, *args: Any, **kwargs: Any) -> Any:
        """An autograd kernel slows every dispatch, so an opaque op gets one only once needed."""
        run = functools.partial(self._kernel, *args, **kwargs)
        if self._install_autograd():
            schema = self.spec.schema
            return _autograd.without_backward(self.name, schema, run, schema.bind(args, kwargs))
        with torch.no_grad():
            return run()

    def _differentiate(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        spec = self.spec
        gradient = _autograd.needs_grad((*args, *kwargs.values()))
        if spec.selects and (gradient or _torch.forward_ad_active()):
            return spec.schema.apply(self._scope["_op_inline"], spec.schema.bind(args, kwargs))
        kernel = self._kernel if spec.dispatch_key is None else None
        run = functools.partial(_torch.skip_autograd, self.overload, keys, kernel, args, kwargs)
        if not gradient:
            return run()
        arguments = spec.schema.bind(args, kwargs)
        return _autograd.without_backward(self.name, spec.schema, run, arguments)


def _where_defined(library: Library, definition: Definition) -> str:
    """torch names the first definition's place only when it refuses a second."""
    try:
        library.define(f"{definition.op_name}{definition.spec.schema}")
    except RuntimeError as error:
        found = re.search(r"Original registration: .*", str(error))
        return found[0] if found else ""
    return ""


def _describe_all() -> str:
    parts: list[Any] = []
    for name, definition in sorted(definitions.copy().items()):
        spec = definition.spec
        traced_body = spec.function if spec.selects else None
        parts += [name, str(spec.as_torch_sees_it), spec.fake, traced_body, definition.backward]
    return fingerprint(parts)


def _prove_fake(definition: Definition, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
    """Compare dtypes on the first real call after tracing: Inductor asserts sizes, not dtypes."""
    result = run()
    try:
        expected = definition.expected(arguments)
    except Exception:  # The fake may only suit the calls that were traced.
        expected = result
    pairs = zip(_results.tensors_in([result]), _results.tensors_in([expected]), strict=False)
    for real, fake in pairs:
        if real.dtype != fake.dtype:
            raise RuntimeError(
                f"{definition.name} returned {real.dtype} where its fake says {fake.dtype}, so "
                "compiled code would misread it; make the fake (or out_shape) and the body agree"
            )
    definition._unproven_fake = False
    definition.forget_plans()
    return result
