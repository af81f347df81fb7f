"""`opstrata verify`."""

from pathlib import Path
from typing import Annotated

import typer

from opstrata.bench._errors import UsageError
from opstrata.bench.cli._measuring import check_outputs
from opstrata.bench.cli._shared import Device, Dtypes, Json, Kernels, Load, Ops, console


def verify(
    ops: Ops = None,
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
) -> None:
    """Check kernels against their reference on hard inputs, with or without a GPU."""
    if not 0 < timeout <= 86400:
        raise UsageError(f"--timeout must be more than 0 and at most 86400 seconds, not {timeout}")
    if not 0 <= seed < 2**62:
        raise UsageError(f"--seed must be from 0 to 2^62, not {seed}")

    from opstrata.bench._verify import Report
    from opstrata.bench._verify._request import Request

    check_outputs([json], [workload, *(load or ())])
    request = Request(
        ops or (), load or (), kernel or (), dtype or (), device, seed, case, workload
    )
    results = []
    for result in request.run(timeout):
        results.append(result)
        console.print(str(result), soft_wrap=True)
    report = Report(tuple(results))
    console.print(report.details(), soft_wrap=True)
    if json is not None:
        report.save(json)
    if not report.ok:
        raise typer.Exit(1)
