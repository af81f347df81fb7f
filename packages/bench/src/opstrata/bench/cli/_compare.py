"""`opstrata compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opstrata.harness.command.options import Json, check_outputs, console, errors
from opstrata.harness.errors import UsageError

Threshold = Annotated[
    float, typer.Option("--threshold", metavar="PERCENT", help="The slowdown that is tolerated.")
]


def compare(
    old: Annotated[Path, typer.Argument(help="Results from `opstrata bench --json`.")],
    new: Annotated[Path, typer.Argument(help="Results of the change under test.")],
    threshold: Threshold = 10.0,
    json: Json = None,
) -> None:
    """Fail if a kernel is wrong, or became slower beyond both the threshold and the noise."""
    from opstrata.bench._results.compare import FAILING
    from opstrata.bench._results.compare import compare as compare_runs
    from opstrata.bench._results.results import Results
    from opstrata.harness import files
    from opstrata.harness.text import plain, short_name

    if not 0 <= threshold < 1e6:
        raise UsageError(f"--threshold is a percentage of 0 or more, such as 10; got {threshold}")
    check_outputs([json], [old, new])
    before, after = Results.load(old), Results.load(new)
    found = compare_runs(before, after, threshold / 100)
    for warning in found.warnings:
        errors.print(f"warning: {plain(warning)}", soft_wrap=True)
    failed = [change for change in found.changes if change.kind in FAILING]
    for change in (*failed, *(c for c in found.changes if c not in failed)):
        kind = change.kind.upper() if change in failed else change.kind
        ratio = f"{change.ratio:.2f}x the time" if change.ratio else None
        details = ", ".join(filter(None, [change.kernel, ratio, change.note]))
        line = f"{kind:<9}{short_name(change.op)} {change.dtype} {change.label}: {details}"
        console.print(plain(line.removesuffix(": ")), soft_wrap=True)
    regressions = sum(change.kind != "busy" for change in failed)
    console.print(
        f"Timings compared: {found.compared}. Regressions: {regressions} "
        f"(threshold {threshold:g}%).",
        soft_wrap=True,
    )
    if not found.compared:
        errors.print("FAILED: the two runs have no timed kernel in common", soft_wrap=True)
    if json is not None:
        header = {"hardware": after.hardware, "ok": found.ok, "threshold_percent": threshold}
        files.save(json, "comparison", {**header, **asdict(found)})
    raise typer.Exit(0 if found.ok else 1)
