"""`opstrata compile`."""

import os
from typing import Annotated

import typer

from opstrata.bench.cli._measuring import Shape, check_outputs
from opstrata.bench.cli._shared import Dtypes, Json, Kernels, Load, Ops, console


def compile_(
    ops: Ops = None,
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

    from opstrata.bench import _lookup, _shapes
    from opstrata.bench._cases import has_inputs, shape_keys
    from opstrata.bench._compile import Build, CompileReport, compile_kernels, find_target
    from opstrata.bench._verify._request import chosen_kernels, chosen_ops

    check_outputs([json], load or ())
    targets = list(dict.fromkeys(map(find_target, target or ["sm_90"])))
    dtypes = list(dict.fromkeys(map(_lookup.find_dtype, dtype or ())))
    _lookup.load_modules(load or ())
    chosen = [op for op in chosen_ops(ops or (), bool(load)) if ops or has_inputs(op)]
    shapes = _shapes.from_flags(shape, shape_keys(chosen)) if shape else None
    builds: list[Build] = []
    for op, each in chosen_kernels(chosen, kernel or ()):
        own = compile_kernels(op, each.name, targets=targets, shapes=shapes, dtypes=dtypes)
        builds += own.builds
        console.print(own.table(), end="\n\n", soft_wrap=True)
    report = CompileReport(tuple(builds))
    console.print(report.summary(), soft_wrap=True)
    if json is not None:
        report.save(json)
    if not report.ok:
        raise typer.Exit(1)
