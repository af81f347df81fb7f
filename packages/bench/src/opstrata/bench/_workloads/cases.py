"""Cases: one op at one dtype and shape, from built-in shapes, the user's, or a workload."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._workloads.meta import NoticingMissingValues
from opstrata.bench._workloads.model_config import ModelSizes, size_keys
from opstrata.bench._workloads.shapes import Shape
from opstrata.bench._workloads.workload import Workload, merge_alike
from opstrata.signatures import Cost, InputGenerator
from opstrata.verify._errors import UsageError, first_line
from opstrata.verify._lookup import AnyOp, find_op, generator_for, shapes_for
from opstrata.verify._tensors import tensors_in
from opstrata.verify._text import dtype_name, short_name

# A CPU needs seconds for each call above this, so built-in shapes stop here.
_CPU_BYTES = 160 * 2**20
_CPU_OPERATIONS = 10**10
# A workload with more different calls of an op than this is measured at each power of two.
_MAX_CALLS_OF_AN_OP = 32


@dataclass(frozen=True)
class TimedCase:
    """One op at one dtype and shape, to be timed.

    `make` gives its arguments on a device. `count` is how often a workload made this call, and
    otherwise 1.
    """

    op: AnyOp
    dtype: torch.dtype
    label: str
    make: Callable[[torch.device], dict[str, Any]]
    shape: Shape = field(default_factory=dict)
    count: int = 1

    def __str__(self) -> str:
        return f"{short_name(self.op.name)} {dtype_name(self.dtype)} {self.label}"

    def generator(self, device: torch.device) -> InputGenerator:
        """The op's own, or one that knows no costs and no baselines."""
        try:
            return generator_for(self.op, self.dtype, device)
        except UsageError:
            return InputGenerator("", "", self.dtype, {}, device=device)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        try:
            return self.op.bind(**self.make(device))
        except UsageError:
            raise
        except (ValueError, TypeError) as error:
            raise UsageError(f"{self}: {first_line(error)}") from error

    @cached_property
    def outline(self) -> tuple[dict[str, Any], Any] | None:
        """The arguments and the result as meta tensors, if the generator can make those."""
        try:
            with NoticingMissingValues():
                arguments = self.arguments(torch.device("meta"))
                return arguments, self.op.overload(**arguments)
        except Exception as error:
            if math.prod(n for n in self.shape.values() if type(n) is int) >= 2**60:
                raise UsageError(f"{self} needs more than 2^63 bytes of memory") from error
            if isinstance(error, UsageError):
                raise
            if isinstance(error, ValueError | TypeError):
                raise UsageError(f"{self}: {first_line(error)}") from error
        return None

    def cost(self, arguments: Mapping[str, Any], result: Any) -> Cost:
        tensors = list(tensors_in(arguments))
        own = self.generator(tensors[0].device if tensors else torch.device("cpu")).cost(arguments)
        written = [arguments[name] for name in self.op.mutates_args]
        return own or Cost(sum(t.nbytes for t in tensors_in([arguments, result, written])))


@dataclass(frozen=True)
class TokenCount:
    """A call's tokens: the product of `argument`'s sizes, less its `row_dims` last ones."""

    argument: str | None
    row_dims: int
    tokens: int


def count_tokens(case: TimedCase, arguments: Mapping[str, Any]) -> TokenCount:
    """By the first tensor. A generator's own has one leading dimension, which shows its rows."""
    name = next((name for name, value in arguments.items() if isinstance(value, Tensor)), None)
    if name is None:
        return TokenCount(None, 0, 1)
    shape = arguments[name].shape
    try:
        row_dims = _example(case.op, case.dtype)[name].dim() - 1
    except (UsageError, KeyError, AttributeError):
        row_dims = 1 if len(shape) > 1 else 0
    row_dims = max(row_dims, 0)
    return TokenCount(name, row_dims, math.prod(shape[: max(len(shape) - row_dims, 0)]))


def shape_keys(ops: Iterable[AnyOp]) -> dict[str, Any]:
    """The keys that these ops' generators take, each with an example of its values."""
    keys: dict[str, Any] = {}
    for op in ops:
        generate = generator_for(op, torch.float32, "cpu").generate
        own: dict[str, Any] = {
            p.name: 1 if p.default is p.empty else p.default
            for p in inspect.signature(generate).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        for shape in _registered(op):
            own.update({key: value for key, value in shape.items() if value is not None})
        keys = {**keys, **own}
    return keys


def why_unsized(op: AnyOp, shapes: Sequence[Shape], model: ModelSizes | None) -> str | None:
    """Why the model and these shapes together do not size the op, or None if they do."""
    if model is None:
        return None
    keys = shape_keys([op])
    needed = size_keys(next(iter(_registered(op)), {}))
    if "rotary" in keys and "rotary" in model.unknown:
        needed.append("rotary")
    sizes = model.for_op(keys)
    for shape in shapes or [{}]:
        if lacking := [key for key in needed if key not in sizes and key not in shape]:
            reason = model.unknown.get(lacking[0], "its config has no such field")
            flags = " ".join(f"--shape {key}=N" for key in lacking)
            return (
                f"the model does not give {lacking[0]}, which {short_name(op.name)} needs: "
                f"{reason}; add {flags}"
            )
    return None


def without_sizes(shape: Shape) -> Shape:
    """What a shape says beyond a model's sizes, such as its token count."""
    sizes = size_keys(shape)
    return {key: value for key, value in shape.items() if key not in sizes}


def from_shapes(
    op: AnyOp, dtype: torch.dtype, shapes: Iterable[Shape], model: ModelSizes | None = None
) -> list[TimedCase]:
    """A key that a shape lacks comes from the model, or else from the op's first built-in shape.

    A model's size never comes from there: there are no cases if `why_unsized` gives a reason.
    """
    shapes = list(shapes)
    if why_unsized(op, shapes, model) is not None:
        return []
    keys, first = shape_keys([op]), next(iter(_registered(op)), {})
    sizes = {} if model is None else model.for_op(keys)
    cases: dict[str, TimedCase] = {}
    for shape in shapes:
        given = {key: value for key, value in {**sizes, **shape}.items() if key in keys}
        case = _at(op, dtype, {**first, **given})
        cases.setdefault(case.label, case)
    return list(cases.values())


def built_in(
    op: AnyOp,
    dtype: torch.dtype,
    device: torch.device,
    *,
    everything: bool = False,
    model: ModelSizes | None = None,
) -> list[TimedCase]:
    """The op's benchmark shapes: all, or those of its first model that suit this device."""
    shapes = shapes_for(op, benchmark=True)
    if not everything and op.name.startswith("opstrata::"):
        sizes = size_keys(shapes[0])
        shapes = [s for s in shapes if all(s.get(key) == shapes[0][key] for key in sizes)]
    if model is None:
        cases = [_at(op, dtype, shape) for shape in shapes]
    else:
        cases = from_shapes(op, dtype, map(without_sizes, shapes), model)
    if everything or device.type != "cpu":
        return cases
    return [case for case in cases if _suits_a_cpu(case)] or cases[:1]


def from_workload(workload: Workload, ops: Sequence[AnyOp] | None) -> list[TimedCase]:
    """The calls of `ops`, or all calls."""
    cases, calls = [], workload.calls
    for name in dict.fromkeys(call.op for call in calls):
        if ops is not None and name not in [op.name for op in ops]:
            continue
        try:
            op = find_op(name)
        except UsageError:
            raise UsageError(f"the workload calls {name}; import that op with --load") from None
        own = [call for call in calls if call.op == name]
        own = merge_alike(own) if len(own) > _MAX_CALLS_OF_AN_OP else own
        cases += [TimedCase(op, c.dtype, c.label, c.arguments, count=c.count) for c in own]
    if not cases:
        raise UsageError(f"the workload holds no calls{'' if ops is None else ' of these ops'}")
    return cases


def _at(op: AnyOp, dtype: torch.dtype, shape: Shape) -> TimedCase:
    def make(device: torch.device) -> dict[str, Any]:
        return generator_for(op, dtype, device).generate(**shape)

    return TimedCase(
        op, dtype, " ".join(f"{key}={value}" for key, value in shape.items()), make, shape
    )


def _registered(op: AnyOp) -> list[Shape]:
    try:
        return shapes_for(op, benchmark=True)
    except UsageError:
        return []


def _example(op: AnyOp, dtype: torch.dtype) -> dict[str, Any]:
    case = _at(op, dtype, shapes_for(op, benchmark=True)[0])
    return case.outline[0] if case.outline else case.arguments(torch.device("cpu"))


def _suits_a_cpu(case: TimedCase) -> bool:
    cost = case.cost(*case.outline) if case.outline else Cost(0)
    return cost.bytes <= _CPU_BYTES and cost.operations <= _CPU_OPERATIONS
