"""`opstrata verify`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opstrata.harness.command.options import (
    Device,
    Dtypes,
    Example,
    Json,
    Kernels,
    Load,
    OpsOrFunctions,
    check_outputs,
    console,
    errors,
    files_named,
    stop_for,
)
from opstrata.harness.errors import UsageError
from opstrata.harness.text import plain

if TYPE_CHECKING:
    from opstrata.verify import Failure


def verify(
    ops: OpsOrFunctions = None,
    example: Example = None,
    reference: Annotated[
        str | None, typer.Option(metavar="NAME", help="Plain torch code that says what is right.")
    ] = None,
    assume: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD",
            help="Such as contiguous, unit_stride:q,k or FILE.py:condition. Repeats.",
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a hazard too.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Only a few cases of each kind.")] = False,
    load: Load = None,
    kernel: Kernels = None,
    dtype: Dtypes = None,
    device: Device = None,
    workload: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Check the calls that capture() recorded instead."),
    ] = None,
    case: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only this case, as a failure names it.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the random inputs.")] = 42,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="A case that takes longer has hung.")
    ] = 30,
    json: Json = None,
    scripts: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Save here a script that repeats each failure."),
    ] = None,
) -> None:
    """Check kernels against their reference on hard inputs, with or without a GPU."""
    if not 0 < timeout <= 86400:
        raise UsageError(f"--timeout must be more than 0 and at most 86400 seconds, not {timeout}")
    if not 0 <= seed < 2**62:
        raise UsageError(f"--seed must be from 0 to 2^62, not {seed}")
    if scripts is not None and not (scripts if scripts.exists() else scripts.parent).is_dir():
        raise UsageError(f"--scripts: {scripts} is no folder, and cannot be made")

    from opstrata.verify._report.text import overview
    from opstrata.verify.cli._jobs import JobNames

    check_outputs([json], [workload, *(load or ()), *files_named(*ops or (), example, reference)])
    names = JobNames(
        ops or (),
        load or (),
        kernel or (),
        dtype or (),
        example=example,
        reference=reference,
        assume=assume or (),
        strict=strict,
        quick=quick,
        device=device,
        seed=seed,
        case=case,
        workload=workload,
    )
    report, error = names.verify(timeout, lambda own: console.print(overview(own), soft_wrap=True))
    console.print(report.details(), soft_wrap=True)
    if json is not None:
        report.save(json)
    if scripts is not None:
        _save_scripts(report.failures, scripts)
    stop_for(error)
    if not report.ok:
        raise typer.Exit(1)


def _save_scripts(failures: list[Failure], folder: Path) -> None:
    """No file that is there already is replaced."""
    for failure in failures:
        words = [failure.op, failure.kernel, failure.dtype, failure.kind]
        stem = re.sub(r"\W+", "_", "_".join(words)).strip("_")[:120]
        path, number = folder / f"{stem}.py", 1
        while path.exists():
            number += 1
            path = folder / f"{stem}_{number}.py"
        try:
            folder.mkdir(exist_ok=True)
            failure.save_script(path)
        except (UsageError, OSError) as error:
            errors.print(plain(f"no script for {failure.kind}: {error}"), soft_wrap=True)
        else:
            console.print(plain(f"Saved {path}"), soft_wrap=True)
