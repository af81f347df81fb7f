"""`opstrata bench`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opstrata.bench.cli import _measuring as options
from opstrata.harness.command.options import (
    Device,
    Dtypes,
    Json,
    Kernels,
    Load,
    Ops,
    Shape,
    check_outputs,
    console,
    stop_for,
)
from opstrata.harness.errors import UsageError

if TYPE_CHECKING:
    from opstrata.bench._results.results import Results

Html = Annotated[Path | None, typer.Option("--html", metavar="PATH", help="Save a page of charts.")]
Csv = Annotated[Path | None, typer.Option("--csv", metavar="PATH", help="Save the table as CSV.")]
Markdown = Annotated[
    Path | None, typer.Option("--markdown", metavar="PATH", help="Save the table as Markdown.")
]
Peers = Annotated[bool, typer.Option("--peers", help="Add Liger's kernels, if it is installed.")]
Dispatch = Annotated[
    bool, typer.Option("--dispatch", help="Time the cost of a call to an empty op instead.")
]


def bench(
    ops: Ops = None,
    model: options.Model = None,
    shape: Shape = None,
    shapes: options.ShapesFile = None,
    workload: options.WorkloadFile = None,
    everything: options.Everything = False,
    dtypes: Dtypes = None,
    kernels: Kernels = None,
    device: Device = None,
    peers: Peers = False,
    dispatch: Dispatch = False,
    load: Load = None,
    json: Json = None,
    html: Html = None,
    csv: Csv = None,
    markdown: Markdown = None,
) -> None:
    """Check each kernel, then time it beside eager torch and torch.compile.

    With no ops or shapes, a CPU takes a short tour of four ops.
    """
    from opstrata.bench._results import page, tables
    from opstrata.bench._timing.benchmark import run_plan
    from opstrata.bench._timing.measure import Lineup
    from opstrata.bench._timing.ranks import join_ranks
    from opstrata.bench._workloads.plan import make_plan

    inputs = [shapes, workload, model, *(load or ())]
    check_outputs([json, html, csv, markdown], inputs)
    if dispatch:
        others = (
            ops,
            *inputs,
            shape,
            everything,
            dtypes,
            kernels,
            device,
            peers,
            html,
            csv,
            markdown,
        )
        if any(others):
            raise UsageError("--dispatch times its own empty ops, and takes only --json")
        _print_dispatch(json)
        return
    if html is not None:
        page.require_plots()
    choices = options.CaseOptions(
        ops, load, kernels, dtypes, model, shape, shapes, workload, everything
    )
    request = choices.parse()
    with join_ranks(device) as ranks:
        plan, lineup = make_plan(request, ranks.device), Lineup(request.kernels, peers=peers)
        results, error = run_plan(plan, lineup, ranks, options.show_progress)
    if ranks.rank == 0 and (results.cases or error is None):
        renderers = [(csv, tables.as_csv), (markdown, tables.as_markdown), (html, page.as_html)]
        _show_and_save(results, json, renderers)
    stop_for(error)
    raise typer.Exit(0 if results.ok and len(results.cases) == len(plan.cases) else 1)


def _show_and_save(
    results: "Results",
    json: Path | None,
    renderers: "Sequence[tuple[Path | None, Callable[[Results], str]]]",
) -> None:
    """A destination that fails keeps the results from no other."""
    from opstrata.harness.writing import write_text

    def save_as(path: Path, render: "Callable[[Results], str]") -> None:
        write_text(path, render(results))

    with ExitStack() as stack:  # It runs every callback, the last first, whatever any raises.
        for path, render in renderers:
            if path is not None:
                stack.callback(save_as, path, render)
        if json is not None:
            stack.callback(results.save, json)
        console.print(str(results), soft_wrap=True)


def _print_dispatch(json: Path | None) -> None:
    from opstrata.bench._timing.dispatch import BASELINE, measure_dispatch
    from opstrata.harness import files, machine
    from opstrata.harness.text import aligned

    costs = measure_dispatch()
    first = [cost for cost in costs if cost.route == BASELINE]
    table = [["", *(c.form for c in first)], ["", *(c.mode for c in first)]]
    for route in dict.fromkeys(cost.route for cost in costs):
        table.append([route, *(f"{c.ratio:.2f}" for c in costs if c.route == route)])
    table.append([f"{BASELINE}, in ns", *(f"{c.nanoseconds:.0f}" for c in first)])
    console.print(
        f"An empty body with three tensors and a float, as a ratio to {BASELINE}.",
        f"{machine.hardware('cpu')['name']}, torch {machine.versions()['torch']}\n",
        *aligned(table),
        sep="\n",
        soft_wrap=True,
    )
    launches = _print_launches()
    if json is not None:
        payload = {"hardware": machine.hardware("cpu"), "costs": [asdict(cost) for cost in costs]}
        files.save(json, "dispatch", {**payload, "launches": launches})


def _print_launches() -> list[dict[str, object]]:
    from opstrata.emulator import is_emulated
    from opstrata.harness.text import aligned
    from opstrata.verify.internal import HAS_TRITON

    if not HAS_TRITON or is_emulated():
        console.print("\nLaunches were not timed: that needs triton, and no emulator.")
        return []
    from opstrata.bench._timing.launches import measure_launches

    costs = measure_launches()
    table = [["", "launches", "ns", "ratio for each launch"]]
    table += [[c.op, str(c.launches), f"{c.nanoseconds:.0f}", f"{c.ratio:.2f}"] for c in costs]
    console.print(
        "\nThe host's cost of each op's Triton kernel, with the driver's last step left out, as a",
        "ratio to a minimal kernel[grid](...) with one empty_like.\n",
        *aligned(table),
        sep="\n",
        soft_wrap=True,
    )
    return [asdict(cost) for cost in costs]
