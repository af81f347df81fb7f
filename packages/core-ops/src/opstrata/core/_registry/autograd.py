"""An op's gradients: by its own backward, through its reference, or else a clear refusal."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.library import Library

from opstrata.core._calling.caller import Caller
from opstrata.core._registry.fake import Fake
from opstrata.core._registry.no_backward import without_backward
from opstrata.core._registry.origin import are_same
from opstrata.core._schema.results import needs_grad
from opstrata.core._schema.schema import Function
from opstrata.core._torch import dispatch, handles

lock = threading.RLock()  # Held for each registration with torch.


class Autograd:
    """The autograd kernel of one op.

    Attributes:
        backward: What `register_autograd` was given, if it was called.
        overload: The op, once it is defined.
    """

    def __init__(self, caller: Caller, fake: Fake, runs_body: Callable[[str], bool]) -> None:
        self._caller, self._fake, self._runs_body = caller, fake, runs_body
        self._library: Library | None = None
        self.backward: tuple[Function, Function | None] | None = None
        self.overload: Any = None

    def install(self) -> bool:
        """Register `_kernel`. Returns False if the op's owner has given torch a backward."""
        with lock:
            if self._library is None:
                if self.overload and dispatch.has_kernel(self._caller.name, "Autograd"):
                    return False
                name = self._caller.name
                self._new_library().impl(name, self._kernel, "Autograd", with_keyset=True)
            return True

    def remove(self) -> None:
        handles.release(self._library)
        self._library = self.backward = None

    def set_backward(self, backward: Function, setup_context: Function | None) -> None:
        if are_same(self.backward, (backward, setup_context)):
            return
        self.remove()
        try:
            name, library = self._caller.name, self._new_library()
            torch.library.register_autograd(
                name, backward, setup_context=setup_context, lib=library
            )
        except Exception:
            self.remove()
            self.install()
            raise
        self.backward = backward, setup_context
        self._fake.forget_compiled_code()

    def first_gradient(self, arguments: Mapping[str, Any]) -> Any:
        """An autograd kernel slows every dispatch, so an opaque op gets one only once needed."""
        run = functools.partial(self._caller.run, arguments)
        if self.install():
            return without_backward(self._caller.name, self._caller.spec.schema, run, arguments)
        with torch.no_grad():
            return run()

    def _new_library(self) -> Library:
        handles.forget_dispatch_cache(self.overload)
        self._library = Library(self._caller.name.partition("::")[0], "FRAGMENT")
        return self._library

    def _kernel(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`keys` are the dispatch keys that are left."""
        caller, spec = self._caller, self._caller.spec
        arguments = spec.schema.bind(args, kwargs)
        has_gradient = needs_grad(arguments.values())
        if spec.selects and (has_gradient or dispatch.forward_ad_active()):
            self._fake.on_trace(arguments, result=None, inlines=True)
            return caller.run_reference(args, kwargs)
        if spec.selects and any(getattr(each, "constant", None) is not None for each in args):
            self._fake.on_trace(arguments, None)  # For constants a tracer would skip the fake.
        backend = dispatch.backend_below_autograd(keys)
        if backend is not None and self._runs_body(backend):
            run = functools.partial(caller.run, arguments)
        else:
            run = functools.partial(dispatch.call_below_autograd, self.overload, keys, args, kwargs)
            if spec.selects:
                return caller.serve_subclasses(run, args, kwargs)
        if has_gradient:
            return without_backward(caller.name, spec.schema, run, arguments)
        return run()
