"""The cases to time: at an op's built-in shapes, at the user's, or at a model's sizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._workloads.model_config import ModelSizes, size_keys
from opstrata.harness.calls.case import TimedCase, benchmark_shapes, shape_keys
from opstrata.harness.calls.shapes import Shape
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import AnyOp, generator_for, shapes_for
from opstrata.harness.text import short_name
from opstrata.signatures import Cost

# A CPU needs seconds for each call above this, so built-in shapes stop here.
_CPU_BYTES = 160 * 2**20
_CPU_OPERATIONS = 10**10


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


def why_unsized(op: AnyOp, shapes: Sequence[Shape], model: ModelSizes | None) -> str | None:
    """Why the model and these shapes together do not size the op, or None if they do."""
    if model is None:
        return None
    keys = shape_keys([op])
    needed = size_keys(next(iter(benchmark_shapes(op)), {}))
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
    keys, first = shape_keys([op]), next(iter(benchmark_shapes(op)), {})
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


def _at(op: AnyOp, dtype: torch.dtype, shape: Shape) -> TimedCase:
    def make(device: torch.device) -> dict[str, Any]:
        return generator_for(op, dtype, device).generate(**shape)

    return TimedCase(
        op, dtype, " ".join(f"{key}={value}" for key, value in shape.items()), make, shape
    )


def _example(op: AnyOp, dtype: torch.dtype) -> dict[str, Any]:
    case = _at(op, dtype, shapes_for(op, benchmark=True)[0])
    return case.outline[0] if case.outline else case.arguments(torch.device("cpu"))


def _suits_a_cpu(case: TimedCase) -> bool:
    cost = case.cost(*case.outline) if case.outline else Cost(0)
    return cost.bytes <= _CPU_BYTES and cost.operations <= _CPU_OPERATIONS
