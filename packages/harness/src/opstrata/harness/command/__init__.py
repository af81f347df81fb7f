"""The shell of the `opstrata` command. Each package that is installed brings its own commands.

Commands only parse and print, and import torch once they run.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata, util
from typing import Annotated

import typer

from opstrata.harness.command.options import console, errors
from opstrata.harness.errors import UsageError
from opstrata.harness.text import plain

_PACKAGES = ("verify", "bench")  # The module `cli` of each has a table `COMMANDS`.


def build_app() -> typer.Typer:
    installed = [name for name in _PACKAGES if util.find_spec(f"opstrata.{name}")]
    missing = [
        f"opstrata-{name} adds more commands. " for name in _PACKAGES if name not in installed
    ]
    app = typer.Typer(
        help="Verify, benchmark and tune torch kernels.",
        epilog="".join(missing)
        + "Exit status: 0 if all is well, 1 for a failed check, 2 for a wrong call.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for package in installed:
        for name, command in import_module(f"opstrata.{package}.cli").COMMANDS.items():
            app.command(name)(command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    # This is the default of every supported Triton, and 3.9 warns unless it is spelled out.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    try:
        build_app()(args, prog_name="opstrata")
    except UsageError as error:
        errors.print(f"error: {plain(' '.join(str(error).split()))}", soft_wrap=True)
        sys.exit(2)


def _show_version(is_asked_for: bool) -> None:
    if not is_asked_for:
        return
    try:
        version = metadata.version("opstrata-harness")
    except metadata.PackageNotFoundError:
        version = "from a checkout"
    console.print(f"opstrata {version}")
    raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass
