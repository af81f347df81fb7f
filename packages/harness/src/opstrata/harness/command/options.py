"""Options and consoles that the commands have in common."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opstrata.harness.errors import UsageError
from opstrata.harness.writing import check_writable, is_stream

# Markup is off so that names which users chose print as they are.
console = Console(markup=False, highlight=False, emoji=False)
errors = Console(stderr=True, markup=False, highlight=False, emoji=False)

Ops = Annotated[
    list[str] | None,
    typer.Argument(help="Ops, such as rms_norm or acme::scale. Default: all.", show_default=False),
]
OpsOrFunctions = Annotated[
    list[str] | None,
    typer.Argument(
        help="Ops, such as rms_norm, or a function, as in kernels.py:launcher. Default: all ops.",
        show_default=False,
    ),
]
Example = Annotated[
    str | None,
    typer.Option(
        "--example", metavar="NAME", help="One call's arguments, or a function that makes them."
    ),
]
Load = Annotated[
    list[str] | None,
    typer.Option("--load", metavar="MODULE", help="Import this module or file first. Repeats."),
]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="PATH", help="Save the results for programs.")
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="DTYPE", help="bfloat16, float16 or float32. Repeats."),
]
Kernels = Annotated[
    list[str] | None, typer.Option("--kernel", metavar="NAME", help="Only this kernel. Repeats.")
]
Shape = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="KEY=N,N", help="Such as tokens=1,512. Repeats, for each key."),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="Default: the accelerator, else the CPU."),
]


def files_named(*names: str | None) -> list[str]:
    """The files or modules in names such as "kernels.py:launcher"."""
    return [name.rpartition(":")[0] for name in names if name]


def stop_for(error: BaseException | None) -> None:
    """End the command for the error that cut its run short, if any did."""
    if isinstance(error, KeyboardInterrupt):
        errors.print("Interrupted.")
        raise typer.Exit(130)
    if error is not None:
        raise error


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | str | None]) -> None:
    # An input may also be a model's folder, or a module's name.
    names = [f"{path}{end}" for path in inputs if path for end in ("", "/config.json", ".py")]
    taken = {Path(os.path.realpath(name)) for name in names}
    for path in filter(None, outputs):
        check_writable(path)
        if is_stream(path) and not path.is_file():
            continue
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and would be overwritten")
        taken.add(path.resolve())
