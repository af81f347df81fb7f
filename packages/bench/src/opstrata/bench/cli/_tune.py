"""`opstrata tune`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opstrata.bench.cli import _measuring as options
from opstrata.harness.command.options import (
    Device,
    Dtypes,
    Json,
    Load,
    Ops,
    Shape,
    check_outputs,
    console,
    errors,
)
from opstrata.harness.errors import UsageError

if TYPE_CHECKING:
    import torch

    from opstrata.bench._tune.run import Tuning
    from opstrata.bench._workloads.plan import TimingPlan

Output = Annotated[
    Path, typer.Option("--output", "-o", metavar="PATH", help="Where to write the profile.")
]


def tune(
    ops: Ops = None,
    output: Output = Path("profile.json"),
    workload: options.WorkloadFile = None,
    model: options.Model = None,
    shape: Shape = None,
    shapes: options.ShapesFile = None,
    everything: options.Everything = False,
    dtypes: Dtypes = None,
    device: Device = None,
    load: Load = None,
    json: Json = None,
) -> None:
    """Verify and time each kernel, and write the winners as a profile for load_profile().

    Run the same command again to resume after an interruption.
    """
    from opstrata.bench._timing.ranks import join_ranks
    from opstrata.bench._tune import run

    check_outputs([output, json], [shapes, workload, model, *(load or ())])
    if output.exists() and not output.is_file():
        raise UsageError(f"cannot write a profile to {output}; name a file")
    choices = options.CaseOptions(
        ops, load, None, dtypes, model, shape, shapes, workload, everything
    )
    with join_ranks(device) as ranks:
        make_plan = partial(_plan, choices, ranks.device)
        try:
            tuning = run.tune(make_plan, output, ranks, options.show_progress)
        except run.MachineBusyError as error:
            errors.print(str(error), soft_wrap=True)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            errors.print("\nInterrupted. Finished cases are kept; run the same command to resume.")
            raise typer.Exit(130) from None
    if ranks.rank:
        return
    console.print(
        *_summary(tuning, workload is not None), f"Wrote {output}", sep="\n", soft_wrap=True
    )
    if json is not None:
        tuning.results.save(json)
    raise typer.Exit(0 if tuning.results.ok else 1)


def _plan(choices: options.CaseOptions, device: torch.device) -> TimingPlan:
    from opstrata.bench._workloads.plan import make_plan, ops_with_inputs

    request = choices.parse()
    if not request.ops and choices.workload is None:
        request = replace(request, ops=ops_with_inputs())
    return make_plan(request, device)


def _summary(tuning: Tuning, has_workload: bool) -> list[str]:
    from opstrata.bench._results.cells import duration, machine
    from opstrata.bench._tune.screening import NOT_CHECKED
    from opstrata.harness.text import aligned, plain, short_name

    rows = [["op", "dtypes", "tokens", "kernel", "why", "calls", "before", "after"]]
    for each in tuning.decisions:
        dtypes = " ".join(dict.fromkeys(dtype for _, dtype in each.format.dtypes))
        upper_end = "+" if each.max_tokens is None else f"-{each.max_tokens}"
        tokens = f"{each.min_tokens}{upper_end}"
        names = [short_name(each.format.op.name), dtypes, tokens, plain(each.kernel or "-")]
        times = map(duration, (each.before_us, each.after_us))
        rows.append([*names, each.because, str(each.calls), *times])
    left_out = {}
    for case in tuning.results.cases:
        for row in case.rows:
            if row.status == "wrong":
                left_out[f"WRONG {short_name(case.op)} {row.name}"] = row.note
            elif row.note.startswith(NOT_CHECKED):
                left_out[f"Left out {short_name(case.op)} {row.name}"] = row.note
    before = sum(each.before_us for each in tuning.decisions)
    saved = before - sum(each.after_us for each in tuning.decisions)
    prepared = any(d.format.op.kernels[d.kernel].prepare for d in tuning.decisions if d.kernel)
    over = "the workload's calls" if has_workload else "one call of each case"
    saved = max(saved, 0)
    lines = [machine(tuning.results)]
    if tuning.resumed:
        lines.append(f"Resumed: {tuning.resumed} cases were already done.")
    lines += ["", *aligned(rows, left=5), ""]
    lines += [plain(f"{kernel}: {note}") for kernel, note in left_out.items()]
    lines += map(plain, tuning.results.notes)
    lines.append(
        f"Over {over}, the profile saves {duration(saved)} of {duration(before)} "
        f"({saved / before:.0%}) in these ops."
    )
    for better in tuning.settings:
        settings = " ".join(f"{name}={value}" for name, value in better.settings.items())
        times_of_its_cases = f"{duration(better.before_us)} to {duration(better.after_us)}"
        lines.append(
            f"Launching {better.table} with {settings} takes its calls from {times_of_its_cases}."
        )
    if prepared:
        lines.append(
            "With warmup or patch_model, a program already has the compiled kernels' share."
        )
    return lines
