"""The call of an op in plain Python. That is all that a call means, whichever way it takes."""

import functools
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from opstrata.core._calling.inlining import inlined
from opstrata.core._calling.routes import Absent, Plan, Routes
from opstrata.core._calling.use_blocks import UseBlocks
from opstrata.core._schema.results import settle, tensors_in
from opstrata.core._schema.schema import Function, Spec
from opstrata.core._torch.dispatch import bump_versions, has_own_dispatch
from opstrata.core._torch.handles import OpOverload
from opstrata.core._torch.tracing import constant_under_dynamo


class Defined(Protocol):
    """What a call needs of the op's `Definition`."""

    def define(self) -> OpOverload: ...
    def runs_body(self, backend: str) -> bool: ...
    def watched(self, function: Function) -> Function: ...


class Caller:
    """Carries out the calls of one op.

    Attributes:
        planner: For an `@op`, makes the plan for a call's arguments and a forced kernel's name.
        is_inlined: Whether the op traces as its reference. Dynamo guards on this.
    """

    def __init__(self, name: str, spec: Spec, defined: Defined) -> None:
        self.name, self._defined = name, defined
        self.planner: Callable[[Mapping[str, Any], str | None], Plan] | None = None
        self.is_inlined = False
        self.use_blocks = UseBlocks(name, self._new_routes)
        self._unaware: set[frozenset[type]] = set()  # Subclasses that have failed to take the op.
        self.set_spec(spec)

    def set_spec(self, spec: Spec) -> None:
        self.spec, self._inline = spec, inlined(spec)
        self.absent = {each.name: Absent() for each in spec.schema.tensors if each.type.optional}
        self._overload: Any = None
        self._floats: Any = None
        self.use_blocks.forget()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """An eager call, with every argument given."""
        if self.is_inlined and torch.compiler.is_compiling():  # As in torch.export.
            return self._inline(*args, **kwargs)
        overload = self._defined.define()
        if self.spec.selects and torch.is_inference_mode_enabled():
            # No autograd kernel runs in this mode, and so none will look after subclasses.
            dispatch = functools.partial(overload, *args, **kwargs)
            return self.serve_subclasses(dispatch, args, kwargs)
        return overload(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same call, as Dynamo sees it."""
        if self.is_inlined:
            return self._inline(*args, **kwargs)
        self._prepare_to_trace()
        values = (*args, *kwargs.values())
        if self._floats is not None and self._floats.need_twin(values):
            return self._floats.call_twin(values)
        return self._overload(*args, **kwargs)

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """What the dispatcher comes to: choose a kernel, run it, and settle its result."""
        schema = self.spec.schema
        self.require_tensors(arguments)
        routes = self.use_blocks.current().routes
        for accepts, kernel in routes.plan_for(arguments if self.spec.selects else {}):  # noqa: B007
            if accepts is None or schema.apply(accepts, arguments):
                break
        if schema.mutated:
            # A kernel that writes through pointers leaves the counters, and so autograd, unaware.
            bump_versions(tensors_in(map(arguments.get, schema.mutated)))
        return settle(self.name, self.spec, schema.apply(kernel, arguments), arguments.values())

    def run_reference(self, args: Any, kwargs: Any) -> Any:
        arguments = self.spec.schema.bind(args, kwargs)
        self.require_tensors(arguments)
        return self.spec.schema.apply(self._inline, arguments)

    def serve_subclasses(self, dispatch: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Offer a subclass the op. The reference serves one that does not know it, as DTensor."""
        subclasses = _subclasses_among((*args, *kwargs.values()))
        if not subclasses:
            return dispatch()
        if subclasses in self._unaware:
            return self.run_reference(args, kwargs)
        forced = self.use_blocks.current().kernel
        try:  # With no shortcut, so that a kernel's error comes through `run`.
            with self.use_blocks.forcing(forced, self._new_routes(forced, has_shortcuts=False)):
                return dispatch()
        except Exception as error:
            if not self._is_refusal(error):
                raise
            result = self.run_reference(args, kwargs)
        self._unaware.add(subclasses)
        return result

    def is_unknown_to(self, values: Iterable[Any]) -> bool:
        return _subclasses_among(values) in self._unaware

    def _is_refusal(self, error: Exception) -> bool:
        """Not if a kernel has raised, or a mutation may have happened already."""
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code is Caller.run.__code__ for frame, _ in frames):
            return False
        return not self.spec.schema.mutated or isinstance(error, NotImplementedError | TypeError)

    def require_tensors(self, arguments: Mapping[str, Any]) -> None:
        """torch lets None pass for a tensor. Engines' opaque ops rely on that, and no `@op` may."""
        for each in self.spec.schema.tensors if self.spec.selects else ():
            if arguments[each.name] is None and not each.type.optional:
                raise ValueError(f"{self.name}: {each.name} must be a tensor, got None")

    @constant_under_dynamo
    def _prepare_to_trace(self) -> None:
        """Dynamo runs this, and does not trace it."""
        from opstrata.core._compiler.loading import changing_floats

        self._overload = self._defined.define()
        self._floats = changing_floats(self._overload, self.spec)

    def _new_routes(self, forced: str | None, has_shortcuts: bool = True) -> Routes:
        def make_plan(arguments: Mapping[str, Any]) -> Plan:
            if self.planner is None:
                return [(None, self._defined.watched(self.spec.function))]
            return self.planner(arguments, forced)

        return Routes(make_plan, lambda key: has_shortcuts and self._defined.runs_body(key))


def _subclasses_among(values: Iterable[Any]) -> frozenset[type]:
    return frozenset(type(each) for each in tensors_in(values) if has_own_dispatch(each))
