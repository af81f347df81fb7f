"""One call of an op, and how to make its arguments."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opstrata.harness.calls.meta import NoticingMissingValues
from opstrata.harness.calls.shapes import Shape
from opstrata.harness.calls.workload import Workload, merge_alike
from opstrata.harness.errors import UsageError, first_line
from opstrata.harness.lookup import AnyOp, find_op, generator_for, shapes_for
from opstrata.harness.nesting import tensors_in
from opstrata.harness.text import dtype_name, short_name
from opstrata.signatures import Cost, InputGenerator

# A workload with more different calls of an op than this is measured at each power of two.
_MAX_CALLS_OF_AN_OP = 32


@dataclass(frozen=True)
class TimedCase:
    """One op at one dtype and shape.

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
        for shape in benchmark_shapes(op):
            own.update({key: value for key, value in shape.items() if value is not None})
        keys = {**keys, **own}
    return keys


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


def benchmark_shapes(op: AnyOp) -> list[Shape]:
    try:
        return shapes_for(op, benchmark=True)
    except UsageError:
        return []
