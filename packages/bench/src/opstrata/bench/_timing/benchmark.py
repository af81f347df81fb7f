"""Measure every case of a plan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from opstrata.bench._results.results import Results
from opstrata.bench._timing.measure import Lineup, measure
from opstrata.bench._timing.ranks import Ranks
from opstrata.bench._workloads.cases import TimedCase, shape_keys
from opstrata.bench._workloads.plan import Plan, Request, make_plan
from opstrata.bench._workloads.shapes import from_objects
from opstrata.verify import _files
from opstrata.verify._lookup import AnyOp, find_device, find_dtype, find_op

# Takes this rank's cases and yields them, so that it can show how far the run is.
Progress = Callable[[Sequence[TimedCase]], Iterable[TimedCase]]


def benchmark(
    op: AnyOp | str,
    kernel: str | None = None,
    *,
    shapes: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> Results:
    """Check each kernel that can run here, then time it beside eager torch and `torch.compile`.

    By default it takes the op's benchmark shapes, bfloat16, and the accelerator or else the CPU.
    A key that a shape lacks comes from the op's first benchmark shape.
    """
    op, where = find_op(op), find_device(device)
    request = Request(
        ops=[op],
        kernels=[] if kernel is None else [kernel],
        dtypes=[] if dtype is None else [find_dtype(dtype)],
        shapes=[] if shapes is None else from_objects(shapes, shape_keys([op]), "shapes"),
    )
    return run_plan(make_plan(request, where), Lineup(request.kernels), Ranks(where))


def run_plan(plan: Plan, lineup: Lineup, ranks: Ranks, progress: Progress = iter) -> Results:
    ranks.require_same("their cases", [str(case) for case in plan.cases])
    own = [measure(case, ranks.device, lineup) for case in progress(ranks.share(plan.cases))]
    shares = ranks.gather(own)
    cases = [shares[i % ranks.size][i // ranks.size] for i in range(len(plan.cases))]
    notes = list(plan.notes)
    if ranks.size > 1:
        notes.append(
            f"{ranks.size} ranks measured {' + '.join(str(len(s)) for s in shares)} cases."
        )
    return Results(tuple(cases), _files.hardware(ranks.device), _files.versions(), tuple(notes))
