"""Emulate kernels even though TRITON_INTERPRET is set.

With that variable `@triton.jit` makes functions for Triton's interpreter, Triton's own `tl.sum`
among them. For the length of a block each of those is turned into the function that it would
otherwise have been.
"""

import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opstrata.emulator._base.patching import patched
from opstrata.emulator._triton.package import Triton

# Each interpreted function that has been found, by its id, and its attributes as a JITFunction.
_twins: dict[int, tuple[Any, dict[str, Any]]] = {}
_VARIABLE = "TRITON_INTERPRET"


@contextmanager
def without_interpreter(triton: Triton) -> Iterator[None]:
    if not triton.knobs.runtime.interpret:
        yield
        return
    interpreted = triton.module("runtime.interpreter").InterpretedFunction
    with ExitStack() as stack:

        def convert_all() -> None:
            for function in [each for each, _ in _twins.values() if type(each) is interpreted]:
                stack.enter_context(_converted(triton, function))

        def find_and_run(function: Any, *args: Any, **kwargs: Any) -> Any:
            """A search of the heap is slow, so it waits for a function that is not yet known."""
            for each in gc.get_objects():
                if type(each) is interpreted:
                    _twins.setdefault(id(each), (each, {}))
            convert_all()
            return function.run(*args, **kwargs)

        stack.enter_context(patched([(interpreted, "run", find_and_run)]))
        if _VARIABLE in os.environ:
            stack.callback(os.environ.__setitem__, _VARIABLE, os.environ.pop(_VARIABLE))
        stack.enter_context(patched([(triton.knobs.runtime, "interpret", False)]))
        stack.callback(os.environ.pop, _VARIABLE, None)
        os.environ.pop(_VARIABLE, None)  # Setting the knob has set the variable.
        convert_all()
        yield


@functools.cache
def _jit_class(interpreted: type, jit: type) -> type:
    """A JITFunction in all but its instances' layout in memory, which `__class__` cannot change."""

    class AsJitFunction(type):
        def mro(cls) -> list[type]:
            return [cls, *jit.__mro__]

    return AsJitFunction(jit.__name__, (interpreted,), {})


@contextmanager
def _converted(triton: Triton, function: Any) -> Iterator[None]:
    own_class: Any = type(function)
    own_attributes, attributes = vars(function), _twins[id(function)][1]
    is_new = not attributes
    function.__class__ = _jit_class(own_class, triton.jit.JITFunction)
    function.__dict__ = attributes
    # A method of tensors, such as `x.sum()`, is a JITFunction itself, and not a wrapper of it.
    core = sys.modules[f"{triton.name}.language.core"]
    source = own_attributes["fn"]
    is_tritons_own = source.__module__.startswith(triton.name + ".")
    is_method = is_tritons_own and source.__name__ in vars(core.tensor)
    try:
        if is_new:
            function.__init__(source, **own_attributes["kwargs"])
        function.pre_run_hooks = own_attributes.get("pre_run_hooks", [])
        with patched([(core.tensor, source.__name__, function)] if is_method else []):
            yield
    finally:
        function.__class__, function.__dict__ = own_class, own_attributes
