"""One op, many kernels."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch

from opstrata.core._ops.parameters import bare, require_callable_as_op, require_same_parameters
from opstrata.core._registry.definition import Definition
from opstrata.core._registry.origin import are_same
from opstrata.core._registry.table import lock, register
from opstrata.core._schema.inference import infer, innermost
from opstrata.core._schema.names import qualified
from opstrata.core._schema.results import map_tensors, needs_grad
from opstrata.core._schema.schema import Function, Spec, as_tags
from opstrata.core._selection.kernel import REFERENCE, Format, Kernel, Priority
from opstrata.core._selection.overrides import names_in
from opstrata.core._selection.selector import Explanation, Selector
from opstrata.core._torch.handles import OpOverload
from opstrata.platforms import Requirement

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Function)

ops_by_name: dict[str, Any] = {}  # The functions that `@op` has returned.
_objects: dict[str, "Op[..., Any]"] = {}  # Those whose methods they carry.


class _OpType(type):
    """Makes `isinstance(value, Op)` true of the functions that `@op` returns."""

    def __instancecheck__(cls, value: object) -> bool:
        name = getattr(value, "name", None) if isinstance(value, FunctionType) else None
        return isinstance(name, str) and ops_by_name.get(name) is value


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
    overload: OpOverload
    kernels: Mapping[str, Kernel]

    def __init__(self, definition: Definition) -> None:
        self.name = definition.name
        self._definition = definition
        self.kernels = self._selector = Selector(definition)
        inlined = names_in("OPSTRATA_INLINE")
        names = ("all", self.name, self.name.removeprefix("opstrata::"))
        definition.caller.is_inlined = any(name in inlined for name in names)
        definition.caller.planner = self._selector.plan
        self.reference, self.signature = definition.spec.function, definition.spec.schema.signature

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
            schema = self._definition.spec.schema
            require_same_parameters(what, function, schema)
            for option, test in (("when", when), ("prepare", prepare)):
                if test is not None:
                    require_callable_as_op(f"{what}: {option}", test, schema)
            kernel = Kernel(name, function, platform, listed, when, priority, prepare)
            with lock:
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
        require_callable_as_op(f"the fake of {self.name}", fake, self._definition.spec.schema)
        with lock:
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
        with lock:
            self._definition.autograd.set_backward(backward, setup_context)
        return backward

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> dict[str, Any]:
        """A call's arguments by name, with the defaults. Raises TypeError if they do not fit."""
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        return self._definition.spec.schema.bind(args, kwargs)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """Which kernel this call would run, and why each other one would not.

        It takes the arguments of the call. Under a profile it prepares what that would.
        """
        definition, arguments = self._definition, self.bind(*args, **kwargs)
        definition.caller.require_tensors(arguments)
        explanation = self._selector.explain(arguments)
        if definition.autograd.backward is None and needs_grad(arguments.values()):
            reason = "has no backward"
            because = "the need for a gradient (use torch.no_grad() for inference)"
        elif definition.caller.is_unknown_to(arguments.values()):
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
        return self._definition.caller.use_blocks.forcing(self._selector.find(kernel, "use()").name)

    def _follow_reload(self) -> None:
        """Drop the kernels that the op's new reference has left behind."""
        spec = self._definition.spec
        if self.reference is spec.function:
            return
        if bare(self.signature) != bare(spec.schema.signature):
            self._selector.drop(lambda kernel: True)
        else:  # Its module will register again those of its kernels that still exist.
            module = innermost(spec.function).__module__
            self._selector.drop(lambda kernel: innermost(kernel.function).__module__ == module)
        self.reference, self.signature = spec.function, spec.schema.signature

    def _as_function(self) -> Any:
        """What users hold: the op's function, with this object's attributes and methods."""
        function = self._definition.function
        vars(function).update(
            name=self.name,
            reference=self.reference,
            signature=self.signature,
            mutates_args=self._definition.spec.schema.mutated,
            overload=self._definition.define(),
            kernels=self.kernels,
            kernel=self.kernel,
            register_fake=self.register_fake,
            register_autograd=self.register_autograd,
            bind=self.bind,
            explain=self.explain,
            use=self.use,
        )
        return functools.update_wrapper(function, self.reference, updated=())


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

        @functools.wraps(reference)
        def fake(*args: Any, **kwargs: Any) -> Any:
            result = reference(*args, **kwargs) if schema.results else None
            return map_tensors(lambda tensor: tensor.new_empty(tensor.shape), result)

        spec = Spec(reference, schema, fake, contiguous=True, selects=True, tags=as_tags(tags))
        with lock:
            definition = register(name, spec)
            if name not in _objects:
                _objects[name] = Op(definition)
            _objects[name]._follow_reload()
            ops_by_name[name] = _objects[name]._as_function()
            return ops_by_name[name]  # type: ignore[no-any-return]

    return decorate
