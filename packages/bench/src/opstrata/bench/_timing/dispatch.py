"""What it costs to reach an empty kernel by each route."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._timing.interleaved import Sampler, require_idle, undisturbed_rounds
from opstrata.core import Op, Priority, direct_register_custom_op, op, register_custom_op
from opstrata.platforms import Requirement
from opstrata.signatures import format_signatures

BASELINE = "Library.define + impl"
_NAMESPACE = "opstrata_dispatch"
_CALLS = 300
_RESULT = torch.empty(4, device="cpu")


@dataclass(frozen=True)
class DispatchCost:
    """The time of one call of an empty op, by one route.

    `ratio` is the median, over interleaved rounds, of this route's time over the baseline's.
    """

    route: str
    form: str
    mode: str
    nanoseconds: float
    ratio: float


def measure_dispatch() -> list[DispatchCost]:
    costs = []
    for form, (_, routes) in _routes().items():
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                samplers = [make() for make in routes.values()]
                samples, was_busy = undisturbed_rounds(samplers, seconds_each=0.2)
            require_idle(was_busy)
            for route, own in zip(routes, samples, strict=True):
                ratio = statistics.median(a / b for a, b in zip(own, samples[0], strict=True))
                costs.append(
                    DispatchCost(route, form, mode.__name__, statistics.median(own), ratio)
                )
    return costs


def _tensors(dtype: torch.dtype = torch.float32, rank: int = 1) -> list[Tensor]:
    return [torch.empty([4] * rank, dtype=dtype, device="cpu") for _ in range(3)]


def _sampler(
    route: Callable[..., Any],
    block: Callable[[], AbstractContextManager[object]] = nullcontext,
    is_repeated: bool = False,
) -> Sampler:
    """Times calls inside `block`. With `is_repeated`, one tensor is passed twice."""
    a, b, c = _tensors()
    if is_repeated:
        b = a

    def sample() -> float:
        with block():
            start = time.perf_counter_ns()
            for _ in repeat(None, _CALLS):
                route(a, b, c, 0.5)
            return (time.perf_counter_ns() - start) / _CALLS

    sample()
    return sample


def _sampler_of_many_layouts(route: Callable[..., Any]) -> Sampler:
    """Each call has another dtype or rank than the last, twenty in all."""
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    layouts = [_tensors(dtype, rank) for dtype in dtypes for rank in range(5)]
    calls = layouts * (_CALLS // len(layouts))

    def sample() -> float:
        start = time.perf_counter_ns()
        for a, b, c in calls:
            route(a, b, c, 0.5)
        return (time.perf_counter_ns() - start) / len(calls)

    sample()
    return sample


def _returning(a: Tensor, b: Tensor, c: Tensor, factor: float) -> Tensor:
    return _RESULT


def _in_place(a: Tensor, b: Tensor, c: Tensor, factor: float) -> None:
    return None


@cache
def _routes() -> dict[str, tuple[object, dict[str, Callable[[], Sampler]]]]:
    return {"returning": _register(_returning, []), "in place": _register(_in_place, ["a"])}


def _register(
    body: Callable[..., Any], mutated: list[str]
) -> tuple[object, dict[str, Callable[[], Sampler]]]:
    """The library that must outlive the routes to `body`, and what makes a sampler for each."""
    name, ops = body.__name__, getattr(torch.ops, _NAMESPACE)
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    library.define(f"library{name}{torch.library.infer_schema(body, mutates_args=mutated)}")
    library.impl(f"library{name}", body, "CPU")

    # An op for each row, so that no row finds the guards of another in its way.
    selecting, repeated, varied = (
        _with_kernels(f"{row}{name}", body, mutated) for row in ("selecting", "repeated", "varied")
    )
    varied.kernel("any", priority=1)(body)
    wrapped = register_custom_op(
        body,
        op_name=f"{_NAMESPACE}::wrapped{name}",
        mutates_args=mutated,
        out_shape=None if mutated else 0,
    )
    direct_register_custom_op(f"{_NAMESPACE}::direct{name}", body, mutated)
    custom = torch.library.custom_op(f"{_NAMESPACE}::custom{name}", body, mutates_args=mutated)
    return library, {
        BASELINE: partial(_sampler, getattr(ops, f"library{name}").default),
        "@op with three kernels": partial(_sampler, selecting),
        "@op inside use()": partial(_sampler, selecting, partial(selecting.use, "single")),
        "@op, one tensor twice": partial(_sampler, repeated, is_repeated=True),
        "@op, 20 dtypes and ranks": partial(_sampler_of_many_layouts, varied),
        "register_custom_op": partial(_sampler, wrapped),
        "direct_register_custom_op": partial(_sampler, getattr(ops, f"direct{name}").default),
        "torch.library.custom_op": partial(_sampler, custom),
        "a plain call": partial(_sampler, body),
    }


def _with_kernels(name: str, body: Callable[..., Any], mutated: list[str]) -> Op[..., Any]:
    selecting = op(f"{_NAMESPACE}::{name}", mutates_args=mutated)(body)
    half, single = (
        format_signatures(["a", "b", "c"], "dense", d) for d in (torch.half, torch.float)
    )
    selecting.kernel("gpu", platform=Requirement("cuda"), priority=Priority.SPECIALIZED)(body)
    selecting.kernel("half", formats=half, priority=Priority.PERFORMANT)(body)
    selecting.kernel("single", formats=single, platform=Requirement("cpu"))(body)
    return selecting
