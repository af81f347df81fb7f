"""One op as torch knows it: a schema, a kernel, a fake, and for an `@op` an autocast kernel."""

import functools
from collections.abc import Callable
from typing import Any

from torch.library import Library

from opstrata.core._calling.caller import Caller
from opstrata.core._calling.inlining import AUTOCAST_DEVICES, without_autocast
from opstrata.core._calling.lazy_function import LazyFunction
from opstrata.core._calling.shortcut import has_shortcut, write_call
from opstrata.core._registry.autograd import Autograd, lock
from opstrata.core._registry.fake import Fake
from opstrata.core._registry.origin import place
from opstrata.core._schema.results import needs_grad
from opstrata.core._schema.schema import Function, Spec
from opstrata.core._torch import dispatch, handles, tracing

# Stands between an op and its body: takes the definition, the arguments and a way to go on.
Watcher = Callable[["Definition", dict[str, Any], Callable[[], Any]], Any]
watchers: list[Watcher] = []

_ANY_BACKEND = "CompositeExplicitAutograd"
# The dispatch keys, other than a backend's, whose kernels the plainest call would meet.
_ON_EVERY_ROUTE = ("Composite", "Autograd", "ADInplaceOrView", "BackendSelect")


class Definition:
    """One op. It owns its `Library`, so neither a reload nor the collector can remove it."""

    def __init__(self, name: str, spec: Spec, describe_ops: Callable[[], str]) -> None:
        self.name = name
        self.caller = Caller(name, spec, self)
        self.fake = Fake(self.caller, self.define, describe_ops)
        self.autograd = Autograd(self.caller, self.fake, self.runs_body)
        self._library: Library | None = None
        self._overload: handles.OpOverload | None = None
        self._is_overridden = False
        self._shortcuts: list[LazyFunction] = []

    @property
    def spec(self) -> Spec:
        return self.caller.spec

    @functools.cached_property
    def function(self) -> Function:
        """What users hold and call."""
        return self._new_shortcut(self.caller.call, is_traced=True)

    def define(self) -> handles.OpOverload:
        """Make the op known to torch, if it is not yet. Raises ValueError if torch refuses it."""
        if self._overload is None:
            with lock:
                self._overload = self._overload or self._define()
        return self._overload

    def replace(self, spec: Spec) -> None:
        """Take a new spec, or raise and keep the old."""
        previous, stale = self.spec, self._overload
        self._set_spec(spec)
        if stale is not None and spec.as_torch_sees_it != previous.as_torch_sees_it:
            self._undefine()
            try:
                self.define()
            except ValueError:
                self._set_spec(previous)
                raise
            finally:  # After an error, this defines it as it was.
                handles.redirect(stale, self.define())
        self.fake.forget_compiled_code()

    def forget_plans(self) -> None:
        """Drop all that earlier calls have cached, so that the next one selects afresh."""
        self.caller.use_blocks.forget()

    def watched(self, function: Function) -> Function:
        """`function` behind the watchers; with none it is itself, so they cost nothing when off."""
        active: list[Function] = [functools.partial(watcher, self) for watcher in watchers]
        if self.fake.is_unproven:
            active.append(self.fake.prove)
        if not active:
            return function

        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = self.spec.schema.bind(args, kwargs)
            proceed = functools.partial(function, *args, **kwargs)
            for watcher in active:
                proceed = functools.partial(watcher, arguments, proceed)
            return proceed()

        return run

    def runs_body(self, backend: str) -> bool:
        """False if the body is not registered for this backend, or someone else's kernel is."""
        self.define()
        if self._is_overridden:
            return False
        if self.spec.dispatch_key is not None:
            return self.spec.dispatch_key == backend
        return not dispatch.has_kernel(self.name, backend)

    def note_registered_kernel(self, kernel: Function, key: str) -> None:
        """Someone has registered a kernel for this op with torch, which no shortcut may bypass."""
        is_own = getattr(kernel, "__self__", None) in (self, self.autograd)
        # What `register_autograd` installs only hands on a call that needs no gradient.
        is_backward = getattr(kernel, "__module__", None) == "torch._library.autograd"
        is_in_the_way = key in ("", self.spec.dispatch_key) or key.startswith(_ON_EVERY_ROUTE)
        if is_in_the_way and not is_own and not is_backward:
            self._is_overridden = True
        self.forget_plans()

    def _set_spec(self, spec: Spec) -> None:
        self.caller.set_spec(spec)
        for shortcut in self._shortcuts:
            shortcut.reset()

    def _new_shortcut(self, hand_on: Function, is_traced: bool = False) -> Function:
        writer = functools.partial(write_call, self.caller, hand_on)
        self._shortcuts.append(LazyFunction(self.name, writer, is_traced))
        return self._shortcuts[-1].function

    def _define(self) -> handles.OpOverload:
        spec, (namespace, name) = self.spec, self.name.split("::")
        if handles.overload_named(self.name) is not None:
            raise ValueError(
                f"{self.name} is already defined outside opstrata, so {place(spec.function)} "
                "cannot have that name; choose another"
            )
        library = self._library = Library(namespace, "FRAGMENT")
        try:
            # The schema goes last: until then no thread can reach the op.
            library.impl(name, self._kernel, spec.dispatch_key or _ANY_BACKEND)
            handles.register_fake(library, self.name, self._fake)
            if spec.selects:
                self.autograd.install()
                for kind in AUTOCAST_DEVICES:
                    library.impl(name, self._ignore_autocast, f"Autocast{kind.upper()}")
            library.define(f"{name}{spec.schema}", tags=spec.tags)
        except Exception as error:
            self._undefine()
            raise ValueError(f"torch refused {self.name}{spec.schema}: {error}") from None
        overload = self.autograd.overload = handles.overload_named(self.name)
        if has_shortcut(spec.schema) and tracing.CAN_HIDE_FROM_DYNAMO:
            handles.put_in_front(overload, self._new_shortcut)
        return overload  # type: ignore[no-any-return]

    def _undefine(self) -> None:
        self.autograd.remove()
        handles.release(self._library)
        self._library = self._overload = self.autograd.overload = None

    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.spec.schema.bind(args, kwargs)
        if not self.spec.selects and needs_grad(arguments.values()):
            return self.autograd.first_gradient(arguments)
        return self.caller.run(arguments)

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self.spec.schema.bind(args, kwargs)
        if needs_grad(arguments.values()):
            self.autograd.install()
        result = self.fake.answer(arguments)
        self.fake.on_trace(arguments, result)
        return result

    def _ignore_autocast(self, /, *args: Any, **kwargs: Any) -> Any:
        return without_autocast(self.define(), *args, **kwargs)
