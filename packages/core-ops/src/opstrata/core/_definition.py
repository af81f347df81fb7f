"""One op as torch knows it.

A call of the op starts in its generated `call` (`_codegen`). If a guard passes (`_routes`), that
runs the body at once. Otherwise torch's dispatcher takes it to one of the functions that `_define`
registers: the generated `kernel`, the fake, the autograd kernel or the autocast kernel.
"""

import functools
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.library import Library

from opstrata.core import (
    _autocast,
    _autograd,
    _compile_cache,
    _mutation,
    _results,
    _torch,
    _torch_compile,
)
from opstrata.core._changing_floats import ChangingFloats
from opstrata.core._codegen import GeneratedFunctions
from opstrata.core._fingerprint import fingerprint
from opstrata.core._origin import are_same, place
from opstrata.core._routes import Plan, Routes, UseBlocks, stand_ins
from opstrata.core._spec import Function, Spec
from opstrata.core._subclasses import SubclassFallback, subclasses_among

# Stands between an op and its body: takes the definition, the arguments and a way to go on.
Watcher = Callable[["Definition", dict[str, Any], Callable[[], Any]], Any]

_ANY_BACKEND = "CompositeExplicitAutograd"
# The dispatch keys, other than a backend's, whose kernels the plainest call would meet.
_ON_EVERY_ROUTE = ("Composite", "Autograd", "ADInplaceOrView", "BackendSelect")

lock = threading.RLock()
definitions: dict[str, "Definition"] = {}
watchers: list[Watcher] = []


class Switch:
    """A flag that Dynamo guards on."""

    on = False


class Definition:
    """One op. It owns its `Library` for good, so neither a reload nor the collector can remove it.

    Attributes:
        call: The function that users hold.
        planner: For an `@op`, makes the plan for a call's arguments and a forced kernel's name.
        backward: What `register_autograd` was given, if it was called.
        inlining: Whether the op traces as its reference.
        use_blocks: What `use()` has forced, and the routes that go with it.
        subclasses: Knows which tensor subclasses need the reference.
    """

    def __init__(self, name: str, spec: Spec, *, deferred: bool) -> None:
        self.name = name
        self.namespace, self.op_name = name.split("::")
        self.planner: Callable[[Mapping[str, Any], str | None], Plan] | None = None
        self.backward: tuple[Function, Function | None] | None = None
        self.inlining = Switch()
        self.use_blocks = UseBlocks(name, self._new_routes)
        self._is_deferred = deferred
        self._library: Library | None = None
        self._autograd_library: Library | None = None
        self._overload: _torch.OpOverload | None = None
        self._twin: Definition | None = None
        self._is_traced = False
        self._is_overridden = False
        self._has_unproven_fake = False

        def define() -> None:
            self.define()

        self._generated = GeneratedFunctions(name)
        self._generated.set(
            inlining=self.inlining,
            namespace=getattr(torch.ops, self.namespace),
            define=_torch_compile.constant_under_dynamo(define),
            use_block=self.use_blocks.current,
            dispatch=self._dispatch,
            settle=self._settle,
            require_tensors=self.require_tensors,
            without_backward=self._first_gradient,
        )
        self._set_spec(spec)
        self.call = self._generated.call
        self.subclasses = SubclassFallback(self._generated.kernel)

    @property
    def overload(self) -> _torch.OpOverload:
        self.define()
        assert self._overload is not None
        return self._overload

    def define(self) -> None:
        """Make the op known to torch, if it is not yet."""
        if self._library is None:
            with lock:
                if self._library is None:
                    self._define()

    def replace(self, spec: Spec) -> None:
        """Take a new spec, or raise and keep the old."""
        previous = self.spec
        self._set_spec(spec)
        if self._library is not None and spec.as_torch_sees_it != previous.as_torch_sees_it:
            stale, self.backward = self.overload, None
            self._undefine()
            try:
                self._define()
            except Exception:
                self._set_spec(previous)
                self._define()
                raise
            finally:
                _torch.redirect(stale, self.overload)
        self._drop_compiled_code()

    def set_backward(self, backward: Function, setup_context: Function | None) -> None:
        if are_same(self.backward, (backward, setup_context)):
            return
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

    def note_registered_kernel(self, kernel: Function, key: str) -> None:
        """Someone has registered a kernel for this op with torch, which no route may bypass."""
        is_own = kernel is self._generated.kernel or getattr(kernel, "__self__", None) is self
        # What `register_autograd` installs only hands on a call that needs no gradient.
        is_backward = getattr(kernel, "__module__", None) == "torch._library.autograd"
        is_in_the_way = key in ("", self.spec.dispatch_key) or key.startswith(_ON_EVERY_ROUTE)
        if is_in_the_way and not is_own and not is_backward:
            self._is_overridden = True
        self.forget_plans()

    def forget_plans(self) -> None:
        """Drop all that earlier calls have cached, so that the next one selects afresh."""
        self._body = self.watched(self.spec.function)
        self._generated.set(body=self._body)
        self.use_blocks.forget()

    def watched(self, function: Function) -> Function:
        """`function` behind the watchers; with none it is itself, so they cost nothing when off."""
        active = [] if self.spec.is_internal else list(watchers)
        if self._has_unproven_fake:
            active.append(_prove_fake)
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
        """Whether this call runs the reference, since it needs a gradient and has no backward."""
        return self.backward is None and _autograd.needs_grad(arguments.values())

    def require_tensors(self, arguments: Mapping[str, Any]) -> None:
        """torch lets None pass for a tensor. Engines' opaque ops rely on that, and no `@op` may."""
        if not self.spec.selects:
            return
        for parameter in self.spec.schema.required_tensors:
            if arguments[parameter.name] is None:
                raise ValueError(f"{self.name}: {parameter.name} must be a tensor, got None")

    def expected(self, arguments: Mapping[str, Any]) -> Any:
        """What the fake says of this call."""
        with _torch_compile.fake_mode() as mode, torch.no_grad():
            fakes = {k: _results.map_tensors(mode.from_tensor, v) for k, v in arguments.items()}
            return self.spec.schema.apply(self.overload, fakes)

    # Definition

    def _set_spec(self, spec: Spec) -> None:
        """Make this the op's spec, and write its generated functions. torch is not told."""
        self.spec = spec
        self._inline = _inlined(spec)
        self._generated.write(spec, is_deferred=self._is_deferred)
        self._floats = ChangingFloats(self.name, spec, self._generated.call, self._define_twin)
        self._generated.set(
            inline=self._inline, absent=stand_ins(len(spec.schema.tensors)), **self._floats.names()
        )
        self.forget_plans()

    def _define(self) -> None:
        """Register the kernels and the schema with torch. Raises ValueError if it refuses."""
        spec, library = self.spec, Library(self.namespace, "FRAGMENT")
        namespace = getattr(torch.ops, self.namespace)
        packet, _, overload = self.op_name.partition(".")
        if hasattr(getattr(namespace, packet, None), overload or "default"):
            raise ValueError(
                f"{self.name} is already defined outside opstrata, so {place(spec.function)} "
                f"cannot have that name; choose another. {_where_defined(library, self)}"
            )
        try:
            # The schema goes last: until then no thread can reach the op.
            library.impl(self.op_name, self._generated.kernel, spec.dispatch_key or _ANY_BACKEND)
            torch.library.register_fake(self.name, self._fake, lib=library)
            _mutation.keep_copies(self.name, spec.schema, library)
            if spec.selects:
                self._install_autograd()
                for key in _autocast.KEYS.values():
                    library.impl(self.op_name, self._ignore_autocast, key)
            library.define(f"{self.op_name}{spec.schema}", tags=spec.tags)
        except Exception as error:
            _torch.release(library)
            self._drop_autograd()
            raise ValueError(f"torch refused {self.name}{spec.schema}: {error}") from None
        self._overload = getattr(getattr(namespace, packet), overload or "default")
        self._generated.set(overload=self._overload)
        self._library = library

    def _undefine(self) -> None:
        self._drop_autograd()
        if self._library is not None:
            _torch.release(self._library)
        self._library = None

    def _define_twin(self, name: str, spec: Spec) -> None:
        with lock:
            if self._twin is None:
                self._twin = Definition(name, spec, deferred=False)
                self._twin.define()
            else:
                self._twin._is_traced = False  # This is a compilation, which must not be reset.
                self._twin.replace(spec)

    def _drop_compiled_code(self) -> None:
        if self._is_traced:
            self._is_traced = False
            torch.compiler.reset()

    # Eager calls

    def _new_routes(self, used: str | None) -> Routes:
        def make_plan(arguments: Mapping[str, Any]) -> Plan:
            if self.planner is None:
                return Plan([(None, self._body)])
            return self.planner(arguments, used)

        return Routes(make_plan, self._runs_body)

    def _runs_body(self, backend: str) -> bool:
        """False if the body is not registered for this backend, or someone else's kernel is."""
        self.define()
        if self._is_overridden:
            return False
        if self.spec.dispatch_key is not None:
            return self.spec.dispatch_key == backend
        return not _torch.has_kernel(self.name, backend)

    def _settle(self, result: Any, inputs: Any) -> Any:
        return _results.settle(self.name, self.spec.schema, self.spec.contiguous, result, inputs)

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        """An `@op`'s way into the dispatcher. In inference mode it meets no autograd kernel."""
        run = functools.partial(self.overload, *args, **kwargs)
        if torch.is_inference_mode_enabled():
            return self._serving_subclasses(run, args, kwargs)
        return run()

    def _serving_subclasses(self, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        subclasses = subclasses_among((*args, *kwargs.values()))
        if not subclasses:
            return run()
        reference = functools.partial(self._run_reference, args, kwargs)
        mutates = bool(self.spec.schema.mutated)
        return self.subclasses.serve(subclasses, run, reference, mutates=mutates)

    def _run_reference(self, args: Any, kwargs: Any) -> Any:
        """In the open, where autograd, tracers and subclasses see each of its ops."""
        arguments = self.spec.schema.bind(args, kwargs)
        self.require_tensors(arguments)
        return self.spec.schema.apply(self._inline, arguments)

    def _ignore_autocast(self, /, *args: Any, **kwargs: Any) -> Any:
        return _autocast.without_autocast(self.overload, *args, **kwargs)

    # Tracing

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        """What torch runs to trace the op: the spec's fake, and the compiler's bookkeeping."""
        spec, arguments = self.spec, self.spec.schema.bind(args, kwargs)
        if spec.fake is None and spec.schema.results:
            raise RuntimeError(
                f"{self.name} returns a value but has no fake, so it cannot be traced. Register "
                "it with fake_impl=, or with out_shape= if its result is shaped like an argument"
            )
        self.require_tensors(arguments)
        if _autograd.needs_grad(arguments.values()):
            self._install_autograd()
        offsets = _mutation.mend_offsets(spec.schema, arguments)
        result = None
        if spec.fake is not None:
            # A real result is always new, so a fake that returns its input means one like it.
            answer = spec.schema.apply(spec.fake, arguments)
            result = _results.unshared(answer, arguments.values(), contiguous=False)
        if (context := _torch_compile.tracing_context()) is not None:
            self._is_traced = True
            self._floats.note(arguments)
            _compile_cache.stamp(context, _describe_all, [result, offsets])
            if spec.schema.results and not self._has_unproven_fake:
                self._has_unproven_fake = True
                self.forget_plans()
        return result

    # Gradients

    def _install_autograd(self) -> bool:
        """Register `_differentiate` as the autograd kernel, unless the op has one.

        Returns False if the op's owner has registered a backward with torch directly.
        """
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
                _torch.forget_dispatch_cache(self._overload)
            return True

    def _drop_autograd(self) -> None:
        if self._autograd_library is not None:
            _torch.release(self._autograd_library)
        self._autograd_library = None
        _torch.forget_dispatch_cache(self._overload)

    def _first_gradient(self, /, *args: Any, **kwargs: Any) -> Any:
        """An autograd kernel slows every dispatch, so an opaque op gets one only once needed."""
        run = functools.partial(self._generated.kernel, *args, **kwargs)
        if self._install_autograd():
            schema = self.spec.schema
            return _autograd.without_backward(self.name, schema, run, schema.bind(args, kwargs))
        with torch.no_grad():
            return run()

    def _differentiate(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The autograd kernel. `keys` are the dispatch keys that are left."""
        spec = self.spec
        needs_grad = _autograd.needs_grad((*args, *kwargs.values()))
        if spec.selects and (needs_grad or _torch.forward_ad_active()):
            return self._run_reference(args, kwargs)
        backend = _torch.backend_below_autograd(keys)
        if backend is not None and self._runs_body(backend):
            run = functools.partial(self._generated.kernel, *args, **kwargs)
        else:
            run = functools.partial(_torch.call_below_autograd, self.overload, keys, args, kwargs)
            if spec.selects:
                return self._serving_subclasses(run, args, kwargs)
        if not needs_grad:
            return run()
        arguments = spec.schema.bind(args, kwargs)
        return _autograd.without_backward(self.name, spec.schema, run, arguments)


def _inlined(spec: Spec) -> Function:
    """The body, with the conversions and the copies that a call of the op would make."""
    function, contiguous = spec.function, spec.contiguous
    floats = [
        parameter.name if parameter.keyword_only else position
        for position, parameter in enumerate(spec.schema.parameters)
        if parameter in spec.schema.floats
    ]

    def converted(where: int | str, value: Any) -> Any:
        # As the dispatcher would, since an int and a float promote differently.
        return float(value) if where in floats and type(value) is int else value

    def inline(*args: Any, **kwargs: Any) -> Any:
        args = tuple(converted(position, value) for position, value in enumerate(args))
        kwargs = {name: converted(name, value) for name, value in kwargs.items()}
        return _results.copied(_autocast.without_autocast(function, *args, **kwargs), contiguous)

    return inline


def _where_defined(library: Library, definition: Definition) -> str:
    """torch names the first definition's place only when it refuses a second."""
    try:
        library.define(f"{definition.op_name}{definition.spec.schema}")
    except RuntimeError as error:
        found = re.search(r"Original registration: .*", str(error))
        return found[0] if found else ""
    return ""


def _describe_all() -> str:
    """A digest of all that a compiled graph may have taken from any op."""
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
    definition._has_unproven_fake = False
    definition.forget_plans()
    return result
