"""An @op or a torch.ops overload, as the checks see it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opstrata.bench._errors import UsageError
from opstrata.bench._lookup import AnyOp, find_op
from opstrata.bench._verify import _torch
from opstrata.bench._verify._tensors import Arguments, leaves, map_tensors
from opstrata.core import Op, registered_ops


@dataclass(frozen=True)
class Fault:
    """`kind` is a few words that classify it, such as "wrong values"."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True)
class Subject:
    """`op` is None for a bare overload, which has no reference but itself."""

    name: str
    overload: Any
    op: AnyOp | None
    signature: inspect.Signature
    mutated: tuple[str, ...]
    returns_views: bool = False

    def bind(self, example: Sequence[Any] | Arguments | Tensor) -> dict[str, Any]:
        """Every argument by name, in the order of the parameters."""
        try:
            if isinstance(example, Mapping):
                bound = self.signature.bind(**example)
            else:
                bound = self.signature.bind(
                    *([example] if isinstance(example, Tensor) else example)
                )
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise UsageError(f"{self.name} takes ({names}): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        """By position where that is allowed, as the op itself calls its kernels."""
        bound = self.signature.bind(**arguments)
        return function(*bound.args, **bound.kwargs)

    def results(self, returned: Any, arguments: Arguments) -> dict[str, Any]:
        """All that a call yields, by name: what it returned, and its mutated arguments."""
        name = "result" if "out" in arguments else "out"
        found = {} if returned is None else dict(leaves(name, returned))
        for parameter in self.mutated:
            found.update(leaves(parameter, arguments[parameter]))
        return found

    def faked(self, arguments: Arguments) -> dict[str, Any] | None:
        """What the fake says that a call yields, or None if it cannot say without data."""
        metas = map_tensors(
            lambda _, t: t.new_empty_strided(t.shape, t.stride(), device="meta"), arguments
        )
        try:
            return self.results(self.call(self.overload, metas), metas)
        except Exception:
            return None


def subject_of(op: Any) -> Subject:
    if isinstance(op, Subject):
        return op
    if isinstance(op, _torch.OpOverloadPacket):
        names = op.overloads()
        if "default" not in names and len(names) > 1:
            raise UsageError(f"torch.ops.{op} has several overloads; add one of {', '.join(names)}")
        op = getattr(op, "default" if "default" in names else names[0])
    if isinstance(op, _torch.OpOverload):
        owner = next((each for each in registered_ops() if each.overload is op), None)
        return _of_overload(op) if owner is None else subject_of(owner)
    if not isinstance(op, str | Op):
        raise UsageError(f"expected an @op, its name or a torch.ops overload, got {op!r}")
    found = find_op(op)
    return Subject(found.name, found.overload, found, found.signature, found.mutates_args)


def _of_overload(overload: Any) -> Subject:
    schema, parameter = _torch.schema_of(overload), inspect.Parameter
    parameters = [
        parameter(
            argument.name,
            parameter.KEYWORD_ONLY if argument.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else parameter.empty,
        )
        for argument in schema.arguments
    ]
    mutated = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    views = any(result.alias_info for result in schema.returns)
    return Subject(overload.name(), overload, None, inspect.Signature(parameters), mutated, views)
