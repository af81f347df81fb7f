"""What is verified: an @op, a torch.ops overload or a plain function, as the checks see it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from opstrata.core import Op, registered_ops
from opstrata.core.internal import definitions
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import AnyOp, find_op
from opstrata.harness.nesting import Arguments, leaves, map_tensors, parameter_of, tensors_of
from opstrata.harness.tensors import copies_of, copy_of
from opstrata.verify import _emulator, _torch
from opstrata.verify._lending import Lending, on_device
from opstrata.verify._signature import Example, shared_signature, split_example
from opstrata.verify._triton import is_kernel

Function = Callable[..., Any]
_SEED = 7_654_321  # Unlike a user's, so that a run with it differs from one without.


@dataclass(frozen=True)
class Subject:
    """The thing under test, whichever of the three kinds it is.

    Attributes:
        name: What reports call it.
        signature: Its parameters. The function and the reference can both be called so.
        mutated: The parameters that it writes.
        reference: Plain torch code that says what is right, if there is any.
        op: The @op, if it is one.
        overload: Its entry in torch.ops, unless it is a plain function.
        function: The plain function, if it is one.
        returns_views: Whether its schema lets a result alias an input.
        reference_device: Set if the reference fails on the CPU, to the device of the job.
        attributes: The paths of those that it writes, of any object among those parameters.
    """

    name: str
    signature: inspect.Signature
    mutated: tuple[str, ...] = ()
    reference: Function | None = None
    op: AnyOp | None = None
    overload: Any = None
    function: Function | None = None
    returns_views: bool = False
    reference_device: torch.device | None = None
    attributes: tuple[str, ...] | None = None

    def bind(self, example: Example) -> dict[str, Any]:
        """Every argument by name, in the order of the parameters."""
        args, kwargs = split_example(example)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise UsageError(f"{self.name} takes ({names}): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def call(self, function: Function, arguments: Arguments) -> Any:
        """By position where that is allowed, as an op calls its kernels."""
        bound = self.signature.bind(**arguments)
        return function(*bound.args, **bound.kwargs)

    def writes(self, path: str) -> bool:
        if self.attributes is not None and "." in path:
            return path in self.attributes
        return parameter_of(path) in self.mutated

    def results(self, returned: Any, arguments: Arguments) -> dict[str, Any]:
        """All that a call yields, by path: what it returned, and its mutated arguments."""
        written = {
            path: leaf
            for name in self.mutated
            for path, leaf in leaves(name, arguments[name])
            if self.writes(path)
        }
        members = [] if returned is None else [leaf for _, leaf in leaves("", returned)]
        if self.op is None and members:
            # Whether a launcher also returns the tensors that it has filled is a matter of taste.
            if all(any(member is leaf for leaf in written.values()) for member in members):
                return written
        name = "result" if "out" in arguments else "out"
        return written if returned is None else dict(leaves(name, returned)) | written

    def run_reference(self, arguments: Arguments) -> dict[str, Any]:
        """What the reference yields. It writes to `arguments`, and raises whatever it raises."""
        assert self.reference is not None
        device = self.reference_device
        if device is None:
            return self.results(self.call(self.reference, arguments), arguments)
        with ExitStack() as stack:
            if device.type == "cpu":
                stack.enter_context(_emulator.emulating("h100"))
                device = _emulator.GPU
            stack.enter_context(_emulator.reporting({}, config=0))
            return self._run_reference_on(device, arguments)

    def _run_reference_on(self, device: torch.device, arguments: Arguments) -> dict[str, Any]:
        assert self.reference is not None
        moved = on_device(copies_of(arguments, device), device)
        with nullcontext() if _emulator.is_real_gpu(device) else Lending():
            returned = self.call(self.reference, moved)
        results = self.results(returned, moved)
        written = tensors_of(arguments)
        for path, tensor in tensors_of(moved).items():
            if self.writes(path) or _torch.version_of(tensor) > 1:
                written[path].copy_(tensor)
        return copies_of(results, "cpu")

    def reference_results(self, arguments: Arguments) -> dict[str, Any]:
        """The same, but `arguments` stay as they are, and each run draws the same numbers."""
        own = map_tensors(lambda path, t: copy_of(t) if self.writes(path) else t, arguments)
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(_SEED)
        try:
            with torch.no_grad():
                return self.run_reference(own)
        finally:
            torch.set_rng_state(state)

    def with_reference_placed(self, arguments: Arguments, device: torch.device) -> "Subject":
        """A reference runs on the CPU, unless it turns out to need a GPU for this call."""
        for candidate in (self, replace(self, reference_device=device)):
            try:
                with torch.no_grad():
                    candidate.run_reference(copies_of(arguments))
            except Exception:
                continue
            return candidate
        return self

    @property
    def runs_reference_on_real_gpu(self) -> bool:
        return self.reference_device is not None and _emulator.is_real_gpu(self.reference_device)

    @property
    def is_tagged_random(self) -> bool:
        return self.overload is not None and torch.Tag.nondeterministic_seeded in self.overload.tags

    @property
    def has_own_fake(self) -> bool:
        """False for a plain function, and for an @op whose reference is its fake."""
        if self.op is None:
            return self.overload is not None
        return definitions[self.op.name].spec.given_fake is not None

    @property
    def may_have_backward(self) -> bool:
        """False for an @op that differentiates its reference."""
        return self.op is None or definitions[self.op.name].autograd.backward is not None

    def faked(self, arguments: Arguments) -> dict[str, Any] | None:
        """What the fake says that a call yields, or None if it cannot say without data."""
        metas = map_tensors(
            lambda _, t: t.new_empty_strided(t.shape, t.stride(), device="meta"), arguments
        )
        try:
            return self.results(self.call(self.overload, metas), metas)
        except Exception:
            return None


def subject_of(
    given: Any, example: Example | None = None, reference: Function | None = None
) -> Subject:
    """Raises UsageError for what cannot be verified, or not without an example."""
    if reference is not None and not callable(reference):
        raise UsageError(f"reference must be a function, got {reference!r:.60}")
    if isinstance(given, _torch.OpOverloadPacket):
        given = _only_overload(given)
    if isinstance(given, _torch.OpOverload):
        given = next((op for op in registered_ops() if op.overload is given), given)

    if isinstance(given, str | Op):
        op = find_op(given)
        if reference is not None and reference not in (op, op.reference):
            raise UsageError(f"{op.name} is an @op, whose body is its reference; drop reference=")
        return Subject(op.name, op.signature, op.mutates_args, op.reference, op, op.overload)
    if is_kernel(given):
        raise UsageError(
            "expected a launcher, got a Triton kernel; give the function that launches it"
        )
    if not callable(given):
        raise UsageError(
            f"expected an @op, its name, a torch.ops overload or a function, got {given!r:.60}"
        )
    if isinstance(reference, Op):
        reference = reference.reference
    name = given.name() if isinstance(given, _torch.OpOverload) else _name_of(given)
    if example is None:
        raise UsageError(
            f"expected an @op or an example call; {name} is no @op, so give example=(its arguments)"
        )
    if isinstance(given, _torch.OpOverload):
        return _of_overload(given, reference)
    signature = shared_signature(name, given, reference, example)
    return Subject(name, signature, reference=reference, function=given)


def _only_overload(packet: Any) -> Any:
    names = packet.overloads()
    if "default" not in names and len(names) > 1:
        raise UsageError(f"torch.ops.{packet} has several overloads; add one of {', '.join(names)}")
    return getattr(packet, "default" if "default" in names else names[0])


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(owner := getattr(function, "__self__", None), type):
        return f"{owner.__name__}.{function.__name__}"
    return str(getattr(function, "__name__", type(function).__name__))


def _of_overload(overload: Any, reference: Function | None) -> Subject:
    schema, parameter = _torch.schema_of(overload), inspect.Parameter
    parameters = [
        parameter(
            argument.name,
            parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else parameter.empty,
        )
        for argument in schema.arguments
    ]
    return Subject(
        overload.name(),
        inspect.Signature(parameters),
        tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        reference,
        overload=overload,
        returns_views=any(result.alias_info for result in schema.returns),
    )
