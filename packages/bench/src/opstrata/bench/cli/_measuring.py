"""What `bench` and `tune` have in common: the options that choose cases, and progress."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opstrata.harness.command.options import errors
from opstrata.harness.errors import UsageError

if TYPE_CHECKING:
    from opstrata.bench._workloads.plan import Request
    from opstrata.harness.calls.case import TimedCase

Model = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A Hugging Face id, a folder or a config.json."),
]
ShapesFile = Annotated[
    Path | None, typer.Option("--shapes", metavar="PATH", help="A CSV or JSON file of shapes.")
]
WorkloadFile = Annotated[
    Path | None,
    typer.Option("--workload", metavar="PATH", help="The calls that capture() recorded."),
]
Everything = Annotated[
    bool, typer.Option("--all", help="Every built-in shape, and not only the first model's.")
]


@dataclass(frozen=True)
class CaseOptions:
    """The options that choose cases, as they were typed."""

    ops: list[str] | None
    load: list[str] | None
    kernels: list[str] | None = None
    dtypes: list[str] | None = None
    model: str | None = None
    shape: list[str] | None = None
    shapes: Path | None = None
    workload: Path | None = None
    everything: bool = False

    def parse(self) -> Request:
        from opstrata.bench._workloads.model import model_sizes
        from opstrata.bench._workloads.plan import Request, ops_with_inputs
        from opstrata.harness.calls.case import shape_keys
        from opstrata.harness.calls.shape_files import from_file
        from opstrata.harness.calls.shapes import check_count, from_flags
        from opstrata.harness.calls.workload import Workload
        from opstrata.harness.loading import load_modules
        from opstrata.harness.lookup import find_dtype, find_ops

        load_modules(self.load or ())
        ops = find_ops(self.ops) if self.ops else []
        dtypes = list(dict.fromkeys(map(find_dtype, self.dtypes or ())))
        shapes = []
        if self.shape:
            shapes = from_flags(self.shape, shape_keys(ops or ops_with_inputs()))
        if self.shapes is not None:
            # One file may serve several ops, so it may have columns that these do not use.
            listed = from_file(self.shapes, shape_keys([*ops_with_inputs(), *ops]), _say)
            if twice := sorted({k for s in listed for k in s} & {k for s in shapes for k in s}):
                raise UsageError(f"{twice[0]} is in both --shape and {self.shapes}; keep one")
            check_count(len(listed) * len(shapes))
            shapes = [{**row, **flags} for row in listed for flags in shapes or [{}]]
        if shapes and self.everything:
            raise UsageError("--all means the built-in shapes; drop it, or your own shapes")
        return Request(
            ops=ops,
            kernels=self.kernels or (),
            dtypes=dtypes,
            shapes=shapes,
            model=None if self.model is None else model_sizes(self.model),
            workload=None if self.workload is None else Workload.load(self.workload),
            everything=self.everything,
        )


def show_progress(cases: Sequence[TimedCase]) -> Iterator[TimedCase]:
    """One changing line on a terminal, and a line for each case in a log."""
    from opstrata.harness.text import plain

    labels = [f"[{n}/{len(cases)}] {plain(case)}" for n, case in enumerate(cases, 1)]
    for label, case in zip(labels, cases, strict=True):
        hint = " (a first compile takes half a minute)" if case is cases[0] else ""
        # No live display: its thread would take the interpreter from the code being timed.
        if errors.is_terminal:
            errors.print(label + hint, end="\r", no_wrap=True, overflow="ellipsis")
        else:
            errors.print(label + hint, soft_wrap=True)
        yield case
        if errors.is_terminal:
            errors.print(" " * (errors.width - 1), end="\r")


def _say(text: str) -> None:
    errors.print(text, soft_wrap=True)
