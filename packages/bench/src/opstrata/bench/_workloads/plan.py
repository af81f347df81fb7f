"""From what a user asked for to the cases to measure. Every wrong request is refused here."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from opstrata.bench._workloads.cases import built_in, from_shapes, why_unsized, without_sizes
from opstrata.bench._workloads.model_config import ModelSizes
from opstrata.core import registered_ops
from opstrata.harness.calls.case import TimedCase, from_workload, shape_keys
from opstrata.harness.calls.memory import too_large
from opstrata.harness.calls.shapes import Shape
from opstrata.harness.calls.workload import Workload
from opstrata.harness.errors import UsageError, unknown
from opstrata.harness.lookup import AnyOp, has_generator
from opstrata.harness.text import short_name
from opstrata.platforms import get_platform

# With nothing asked for, a CPU shows these, which every layer of a decoder runs. Compiling takes
# seconds for each op and shape, and the first run should end in a minute or two.
_TOUR_OPS = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "rope")
_TOUR_TOKENS = (1, 512)


@dataclass(frozen=True)
class Request:
    """What a user asked for. Raises UsageError for a named op that the model cannot size."""

    ops: Sequence[AnyOp] = ()
    kernels: Sequence[str] = ()
    dtypes: Sequence[torch.dtype] = ()
    shapes: Sequence[Shape] = ()
    model: ModelSizes | None = None
    workload: Workload | None = None
    everything: bool = False

    def __post_init__(self) -> None:
        if self.workload is None:
            for op in self.ops:
                if reason := why_unsized(op, self.shapes, self.model):
                    raise UsageError(reason)


@dataclass
class TimingPlan:
    """The cases to measure, and notes for the report on what was left out."""

    cases: list[TimedCase] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def make_plan(request: Request, device: torch.device) -> TimingPlan:
    platform = get_platform(device)
    if device.type == "cpu" and not platform.is_cpu():
        raise UsageError(
            f"the platform is set to {platform.name}, but the device is a CPU; timing needs the "
            "real platform, so unset OPSTRATA_PLATFORM"
        )
    if request.workload is None:
        plan = _from_shapes(request, device)
    elif request.shapes or request.model or request.dtypes or request.everything:
        raise UsageError("a workload has its own shapes and dtypes; drop those options")
    else:
        plan = TimingPlan(from_workload(request.workload, request.ops or None))
        if missed := request.workload.unrecorded:
            plan.notes.append(f"The workload leaves out {missed} calls that it had no room for.")

    names = [name for case in plan.cases for name in case.op.kernels]
    for name in request.kernels:
        if name not in names:
            raise unknown("kernel", name, names)
    wanted = set(request.kernels or names)
    asked_for = request.shapes or request.workload
    cases = []
    for case in plan.cases:
        if wanted.isdisjoint(case.op.kernels):
            continue
        problem = too_large(case, device)
        if problem is None:
            cases.append(case)
        elif asked_for:
            raise UsageError(problem)
        else:
            plan.notes.append(f"Left out: {problem}.")
    if not cases:
        raise UsageError(" ".join(plan.notes) or "there is nothing to measure")
    return TimingPlan(cases, plan.notes)


def ops_with_inputs() -> list[AnyOp]:
    return [op for op in registered_ops() if has_generator(op)]


def _from_shapes(request: Request, device: torch.device) -> TimingPlan:
    plan, ops = TimingPlan(), list(request.ops) or ops_with_inputs()
    unsized = not (request.shapes or request.everything)
    tour = unsized and not (request.ops or request.kernels) and device.type == "cpu"
    if tour:
        ops = [op for op in ops if short_name(op.name) in _TOUR_OPS or "::" in short_name(op.name)]
        plan.notes.append("This is a short tour. Name ops for more, or pass --all for everything.")
    for op in ops:
        if reason := why_unsized(op, request.shapes, request.model):
            plan.notes.append(f"Left out: {reason}.")
            continue
        for dtype in request.dtypes or [torch.bfloat16]:
            cases = _of_op(op, dtype, request, device)
            if tour:
                cases = [c for c in cases if c.shape.get("tokens") in _TOUR_TOKENS] or cases
            plan.cases += cases
    return plan


def _of_op(
    op: AnyOp, dtype: torch.dtype, request: Request, device: torch.device
) -> list[TimedCase]:
    if not request.shapes:
        return built_in(op, dtype, device, everything=request.everything, model=request.model)
    shapes = list(request.shapes)
    if "tokens" in shape_keys([op]) and not all("tokens" in shape for shape in shapes):
        free = [without_sizes(case.shape) for case in built_in(op, dtype, device)]
        shapes = []
        for shape in request.shapes:
            if "tokens" in shape:
                shapes.append(shape)
            else:
                shapes += [{**built_in_part, **shape} for built_in_part in free]
    return from_shapes(op, dtype, shapes, request.model)
