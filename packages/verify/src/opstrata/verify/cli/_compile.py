"""`opstrata compile`."""

import itertools
import os
from typing import Annotated

import typer

from opstrata.harness.command.options import (
    Dtypes,
    Example,
    Json,
    Kernels,
    Load,
    OpsOrFunctions,
    Shape,
    check_outputs,
    console,
    files_named,
    stop_for,
)


def compile_(
    ops: OpsOrFunctions = None,
    example: Example = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GPU",
            help="sm_80, sm_90, sm_100 or gfx942. Repeats. Default: sm_90.",
            show_default=False,
        ),
    ] = None,
    load: Load = None,
    kernel: Kernels = None,
    dtype: Dtypes = None,
    shape: Shape = None,
    json: Json = None,
) -> None:
    """Build Triton kernels for a GPU that is not here, and report what they use of it."""
    os.environ.pop("TRITON_INTERPRET", None)  # With it set, triton.jit cannot compile.

    from opstrata.harness.calls.shapes import from_flags
    from opstrata.verify._compile.building import compile_job, find_target, keys_of
    from opstrata.verify._compile.report import Build, CompileReport
    from opstrata.verify.cli._jobs import JobNames, has_inputs

    check_outputs([json], [*(load or ()), *files_named(*ops or (), example)])
    targets = list(dict.fromkeys(map(find_target, target or ["sm_90"])))
    names = JobNames(ops or (), load or (), kernel or (), dtype or (), example, device="cpu")
    jobs = [job for job in names.jobs() if ops or has_inputs(job)]
    shapes = None
    if shape:
        shapes = from_flags(shape, {k: v for job in jobs for k, v in keys_of(job).items()})
    builds: list[Build] = []
    error: BaseException | None = None
    try:
        for job, each in itertools.product(jobs, targets):
            own = compile_job(job, [each], shapes)
            builds += own.builds
            console.print(own.table(), end="\n\n", soft_wrap=True)
    except (Exception, KeyboardInterrupt) as caught:
        if not builds:
            raise
        error = caught
    report = CompileReport(tuple(builds), is_stopped=error is not None)
    console.print(report.summary(), soft_wrap=True)
    if json is not None:
        report.save(json)
    stop_for(error)
    if not report.ok:
        raise typer.Exit(1)
