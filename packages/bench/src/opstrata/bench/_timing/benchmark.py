"""Measure every case of a plan."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from opstrata.bench._results.records import CaseResult
from opstrata.bench._results.results import Results
from opstrata.bench._timing.measure import Lineup, measure
from opstrata.bench._timing.ranks import Ranks
from opstrata.bench._workloads.plan import Request, TimingPlan, make_plan
from opstrata.harness import machine
from opstrata.harness.calls.case import TimedCase, shape_keys
from opstrata.harness.calls.shapes import from_objects
from opstrata.harness.lookup import AnyOp, find_device, find_dtype, find_op
from opstrata.harness.text import counted

# Takes this rank's cases and yields them, so that it can show how far the run is.
ShowProgress = Callable[[Sequence[TimedCase]], Iterable[TimedCase]]


def benchmark(
    op: AnyOp | str,
    kernel: str | None = None,
    *,
    shapes: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> Results:
    """Check each kernel that can run here, then time it beside eager torch and `torch.compile`.

    Args:
        op: An `@op` that has an input generator, or its name.
        kernel: Only this one. By default each.
        shapes: The generator's sizes, such as `[{"tokens": 1}]`. A key that a shape lacks comes
            from the op's first benchmark shape. By default, its benchmark shapes.
        dtype: By default bfloat16.
        device: By default the accelerator, or else the CPU.

    Returns:
        A case for each shape. A wrong kernel is a row with no time, and makes `ok` false.

    Raises:
        ValueError: If a name is unknown, or a shape does not suit the op or fit in memory.

    Example:
        >>> print(benchmark("rms_norm", shapes=[{"tokens": 512, "hidden": 4096}]))
    """
    op, where = find_op(op), find_device(device)
    request = Request(
        ops=[op],
        kernels=[] if kernel is None else [kernel],
        dtypes=[] if dtype is None else [find_dtype(dtype)],
        shapes=[] if shapes is None else from_objects(shapes, shape_keys([op]), "shapes"),
    )
    results, error = run_plan(make_plan(request, where), Lineup(request.kernels), Ranks(where))
    if error is not None:
        raise error
    return results


def run_plan(
    plan: TimingPlan, lineup: Lineup, ranks: Ranks, progress: ShowProgress = iter
) -> tuple[Results, BaseException | None]:
    """The results of the cases that were finished, and any error that stopped this rank."""
    ranks.require_same("their cases", [str(case) for case in plan.cases])
    own: list[CaseResult] = []
    error: BaseException | None = None
    try:
        for case in progress(ranks.share(plan.cases)):
            own.append(measure(case, ranks.device, lineup))
    except (Exception, KeyboardInterrupt) as caught:
        error = caught
    shares = ranks.gather(own)
    cases = [case for turn in itertools.zip_longest(*shares) for case in turn if case is not None]
    notes = list(plan.notes)
    if ranks.size > 1:
        counts = " + ".join(str(len(share)) for share in shares)
        notes.append(f"{ranks.size} ranks measured {counts} cases.")
    if len(cases) < len(plan.cases):
        notes.append(f"The run stopped after {len(cases)} of its {len(plan.cases)} cases.")
    if busy := sum(case.was_busy for case in cases):
        notes.append(
            f"The machine was busy: in {counted(busy, 'case')} this process had to wait for its "
            "cores, so there is no time to give. Run it again when the machine is idle, or with "
            "fewer threads, as in OMP_NUM_THREADS=1."
        )
    hardware = machine.hardware(ranks.device)
    return Results(tuple(cases), hardware, machine.versions(), tuple(notes)), error
