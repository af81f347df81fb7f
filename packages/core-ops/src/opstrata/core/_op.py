"""One op, many kernels."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch

from opstrata.core import _registry, _settings, _torch
from opstrata.core._custom_ops import as_tags, warn_if_pointless
from opstrata.core._definition import Definition
from opstrata.core._kernel import REFERENCE, Format, Kernel, Priority
from opstrata.core._names import DEFAULT_NAMESPACE, qualified
from opstrata.core._origin import are_same, innermost, place
from opstrata.core._plugins import load_plugins
from opstrata.core._profile import read_profile
from opstrata.core._results import map_tensors
from opstrata.core._schema import infer
from opstrata.core._selection import Explanation, Selector
from opstrata.core._spec import Function, Spec
from opstrata.core._spelling import did_you_mean
from opstrata.platforms import Requirement

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Function)

_ops: dict[str, "Op[..., Any]"] = {}


class _OpType(type):
    """Makes `isinstance(value, Op)` true of the functions that `@op` returns."""

    def __instancecheck__(cls, value: object) -> bool:
        name = getattr(value, "name", None) if isinstance(value, FunctionType) else None
        return isinstance(name, str) and _ops.get(name) is value


class Op(Generic[P, R], metaclass=_OpType):
    """A torch op with a reference and any number of kernels. Make one with `@op`, and call it.

    Like what `functools.singledispatch` returns, an op is a plain function that carries these
    attributes and methods: calling any other kind of object would cost a fifth more.

    Attributes:
        name: With its namespace.
        reference: The decorated function, as it was written.
        signature: The reference's, with its annotations resolved.
        mutates_args: The names of the tensors that it writes to.
        overload: This op in `torch.ops`.
        kernels: By name, from the highest priority to the reference.
    """

    name: str
    reference: Callable[P, R]
    signature: inspect.Signature
    mutates_args: tuple[str, ...]
    overload: _torch.OpOverload
    kernels: Mapping[str, Kernel]

    def __init__(self, definition: Definition) -> None:
        self.name = definition.name
        self._definition = definition
        self._selector = Selector(definition)
        self.kernels = _Kernels(self._selector)
        inlined = _settings.names_in("OPSTRATA_INLINE")
        names = ("all", self.name, self.name.removeprefix("opstrata::"))
        definition.inlining.on = any(name in inlined for name in names)
        definition.planner = self._selector.plan

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def kernel(
        self,
        name: str,
        *,
        platform: Requirement | None = None,
        formats: Format | Iterable[Format] | None = None,
        when: Callable[..., object] | None = None,
        priority: int = Priority.PORTABLE,
        prepare: Callable[..., object] | None = None,
    ) -> Callable[[F], F]:
        """Register the decorated function, which has the reference's parameters, as a kernel.

        Args:
            name: What `use`, profiles and reports call it.
            platform: The hardware that it needs. By default any.
            formats: Format signatures, of which a call must meet one. By default any.
            when: Takes the op's arguments, and says whether it can serve them. It may give a
                `Declined` with the reason.
            priority: Of the kernels that can serve a call, the highest does.
            prepare: A slow step, such as compiling, that takes the op's arguments and makes `when`
                true for them. Only tools, `warmup` and a loaded profile call it.

        Raises:
            ValueError: If another function has this name, or the parameters are not the op's.
            TypeError: If an option is of the wrong type.

        Example:
            >>> @swish.kernel("silu", when=lambda x, beta: beta == 1)
            ... def _(x, beta):
            ...     return torch.nn.functional.silu(x)
        """
        what = f"the kernel {name!r} of {self.name}"
        if not isinstance(name, str) or not name or name == REFERENCE:
            raise ValueError(f"{self.name}: a kernel needs a name, and {name!r} cannot be one")
        listed: tuple[Any, ...]
        if formats is None:
            listed = ()
        elif hasattr(formats, "rejects") or not isinstance(formats, Iterable):
            listed = (formats,)
        else:
            listed = tuple(formats)
            if not listed:
                raise ValueError(f"{what}: formats is empty; leave it out to accept every format")
        for option, valid, expected in (
            ("platform", isinstance(platform, Requirement | None), "a Requirement"),
            ("formats", all(hasattr(f, "rejects") for f in listed), "format signatures"),
            ("when", when is None or callable(when), "a function"),
            ("prepare", prepare is None or callable(prepare), "a function"),
            ("priority", isinstance(priority, int), "an int"),
        ):
            if not valid:
                raise TypeError(f"{what}: {option} must be {expected}")

        def decorate(function: F) -> F:
            self._require_same_parameters(what, function)
            for option, test in (("when", when), ("prepare", prepare)):
                if test is not None:
                    self._require_callable_as_op(f"{what}: {option}", test)
            kernel = Kernel(name, function, platform, listed, when, priority, prepare)
            with _registry.lock:
                self._selector.add(kernel, what)
            return function

        return decorate

    def register_fake(self, fake: F) -> F:
        """Describe the results, where the reference cannot be traced or they are not contiguous.

        Args:
            fake: Takes the op's arguments, and returns empty tensors like its results.

        Raises:
            ValueError: If it cannot take the op's arguments.
        """
        self._require_callable_as_op(f"the fake of {self.name}", fake)
        with _registry.lock:
            spec = self._definition.spec
            if not are_same(spec.given_fake, fake):
                self._definition.replace(
                    replace(spec, fake=fake, given_fake=fake, contiguous=False)
                )
        return fake

    def register_autograd(self, backward: F, *, setup_context: Function | None = None) -> F:
        """Give the op a backward, so that its kernels serve where a gradient is needed.

        Args:
            backward: Takes the context and the results' gradients, and returns the inputs'.
            setup_context: Takes `ctx`, `inputs` and `output`, and saves what `backward` needs.

        Raises:
            RuntimeError: If torch takes no backward for the op, as for one that mutates.
        """
        with _registry.lock:
            self._definition.set_backward(backward, setup_context)
        return backward

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> dict[str, Any]:
        """A call's arguments by name, with the defaults. Raises TypeError if they do not fit."""
        try:
            return self._definition.spec.schema.bind(args, kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """Which kernel this call would run, and why each other one would not.

        It takes the arguments of the call. Under a profile it prepares what that would.
        """
        definition, arguments = self._definition, self.bind(*args, **kwargs)
        definition.require_tensors(arguments)
        explanation = self._selector.explain(arguments)
        if definition.differentiates_reference(arguments):
            reason = "has no backward"
            because = "the need for a gradient (use torch.no_grad() for inference)"
        elif definition.subclasses.needs_reference(arguments.values()):
            reason = "takes only plain tensors"
            because = "a tensor subclass that does not know this op"
        else:
            return explanation
        reasons = {name: reason for name in self.kernels if name != REFERENCE}
        return replace(explanation, selected=REFERENCE, decided_by=because, reasons=reasons)

    def use(self, kernel: str) -> AbstractContextManager[None]:
        """Within the block, force a kernel in this thread or asyncio task.

        A call that it cannot serve raises RuntimeError and says why.

        Args:
            kernel: Its name, which is a key of `kernels`.

        Raises:
            ValueError: If the op has no kernel of this name.
        """
        return self._definition.use_blocks.forcing(self._selector.find(kernel, "use()").name)

    def _publish(self) -> Any:
        """The op's function, brought up to date with its definition."""
        definition, spec = self._definition, self._definition.spec
        if hasattr(self, "signature") and _bare(self.signature) != _bare(spec.schema.signature):
            self._selector.drop(lambda kernel: True)  # They no longer fit.
        elif getattr(self, "reference", spec.function) is not spec.function:
            # A reload: its module will register again those of its kernels that still exist.
            module = innermost(spec.function).__module__
            self._selector.drop(lambda kernel: innermost(kernel.function).__module__ == module)
        self.reference, self.signature = spec.function, spec.schema.signature
        self.mutates_args, self.overload = spec.schema.mutated, definition.overload
        methods = {name: getattr(self, name) for name in dir(Op) if not name.startswith("_")}
        vars(definition.call).update(vars(self), **methods, _publish=self._publish)
        return functools.update_wrapper(definition.call, self.reference, updated=())

    def _require_same_parameters(self, what: str, function: Function) -> None:
        if not callable(function):
            raise TypeError(f"{what} must be a function, got {function!r}")
        found, wanted = (_bare(inspect.signature(f)) for f in (function, self.reference))
        # The op fills in defaults, so a kernel may leave them out, but not contradict them.
        filled = []
        for parameter in found.parameters.values():
            default = parameter.default
            if default is parameter.empty and parameter.name in wanted.parameters:
                default = wanted.parameters[parameter.name].default
            filled.append(parameter.replace(default=default))
        if filled != list(wanted.parameters.values()):
            raise ValueError(f"{what}, {place(function)}, takes {found} but must take {wanted}")

    def _require_callable_as_op(self, what: str, function: Function) -> None:
        schema = self._definition.spec.schema
        try:
            schema.apply(inspect.signature(function).bind, schema.signature.parameters)
        except TypeError as error:
            raise ValueError(f"{what} must take {_bare(schema.signature)}: {error}") from None
        except ValueError:  # A builtin has no signature to check.
            return


class _Kernels(Mapping[str, Kernel]):
    """An op's kernels by name. It is a live view, since kernels arrive after their op."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector

    def __getitem__(self, name: str) -> Kernel:
        return self._selector.kernels[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._selector.kernels)

    def __len__(self) -> int:
        return len(self._selector.kernels)

    def __repr__(self) -> str:
        return repr(self._selector.kernels)


def op(
    name: str, *, mutates_args: Iterable[str] = (), tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Make the decorated function an op. Its body is the reference, the schema and the fake.

    Args:
        name: As in "acme::swish". One with no namespace lands in `torch.ops.opstrata`.
        mutates_args: The names of the tensors that it writes to.
        tags: As `torch.library` takes them.

    Raises:
        ValueError: If the name is malformed or belongs to another body, or if an annotation is
            missing or is no type that an op can have.

    Example:
        >>> @op("acme::swish")
        ... def swish(x: Tensor, beta: float = 1.0) -> Tensor:
        ...     return x * torch.sigmoid(beta * x)
    """
    if callable(name):
        raise TypeError('@op needs a name, as in @op("acme::rms_norm")')
    name = qualified(name)

    def decorate(reference: Callable[P, R]) -> Op[P, R]:
        schema = infer(name, reference, mutates_args)
        warn_if_pointless(name, schema, stacklevel=2)

        @functools.wraps(reference)
        def fake(*args: Any, **kwargs: Any) -> Any:
            result = reference(*args, **kwargs) if schema.results else None
            return map_tensors(lambda tensor: tensor.new_empty(tensor.shape), result)

        spec = Spec(reference, schema, fake, contiguous=True, selects=True, tags=as_tags(tags))
        with _registry.lock:
            definition = _registry.register(name, spec)
            published: Op[P, R] = (_ops.get(name) or Op(definition))._publish()
            _ops[name] = published
            return published

    return decorate


def get_op(name: str) -> Op[..., Any]:
    """Look up an `@op` by its name.

    Args:
        name: As in "acme::swish". The namespace "opstrata" may be left out.

    Raises:
        KeyError: If there is none. It suggests the nearest name.
    """
    load_plugins()
    found = _ops.get(name) or _ops.get(f"{DEFAULT_NAMESPACE}::{name}")
    if found is None:
        raise KeyError(f"no @op is named {name!r}.{did_you_mean(name, _ops)}")
    return found


def registered_ops() -> list[Op[..., Any]]:
    """Every `@op`, in the order of registration."""
    load_plugins()
    return list(_ops.values())


@contextmanager
def inline_references(*ops: Op[..., Any] | str) -> Iterator[None]:
    """Within the block, make ops trace as their reference, so that they can fuse.

    It is process-wide, and eager calls still run kernels. `OPSTRATA_INLINE` (op names, or `all`)
    does the same for a whole program.

    Args:
        *ops: `@op`s or their names. With none, all that are registered.

    Raises:
        KeyError: If a name is no `@op`'s.
    """
    chosen = [o if isinstance(o, Op) else get_op(o) for o in ops] or registered_ops()
    before = [(each._definition.inlining, each._definition.inlining.on) for each in chosen]
    for switch, _ in before:
        switch.on = True
    try:
        yield
    finally:
        for switch, on in before:
            switch.on = on


def load_profile(path: str | os.PathLike[str] | None) -> None:
    """Select the winners that `opstrata tune` measured.

    A profile from other hardware, or one that names a missing kernel, warns once.

    Args:
        path: The profile, or None to return to the defaults.

    Raises:
        ValueError: If it is damaged or of a newer format. Nothing changes then.
        OSError: If it cannot be read.
    """
    profile = None if path is None else read_profile(path)
    if profile is not None:
        load_plugins()
        for rule in profile.rules:
            if rule.op in _ops:
                profile.kernel_exists(rule, _ops[rule.op].kernels)
    _settings.set_profile(profile)


def _bare(signature: inspect.Signature) -> inspect.Signature:
    return inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
