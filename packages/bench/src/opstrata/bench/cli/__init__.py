"""The `opstrata` command. It only parses and prints; torch is imported once a command runs."""

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from opstrata.bench.cli import _bench, _compare, _compile, _inspect, _tune, _verify
from opstrata.bench.cli._shared import console, errors
from opstrata.verify._errors import UsageError
from opstrata.verify._text import plain

app = typer.Typer(
    help="Verify, benchmark and tune torch kernels.",
    epilog="Exit status: 0 if all is well, 1 for a failed check, 2 for a wrong call.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked_for: bool) -> None:
    if not is_asked_for:
        return
    try:
        version = metadata.version("opstrata-bench")
    except metadata.PackageNotFoundError:
        version = "from a checkout"
    console.print(f"opstrata {version}")
    raise typer.Exit


@app.callback()
def _group(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command("info")(_inspect.info)
app.command("list")(_inspect.list_)
app.command("explain")(_inspect.explain)
app.command("verify")(_verify.verify)
app.command("compile")(_compile.compile_)
app.command("bench")(_bench.bench)
app.command("tune")(_tune.tune)
app.command("compare")(_compare.compare)


def main(args: Sequence[str] | None = None) -> None:
    try:
        app(args, prog_name="opstrata")
    except UsageError as error:
        errors.print(f"error: {plain(' '.join(str(error).split()))}", soft_wrap=True)
        sys.exit(2)
