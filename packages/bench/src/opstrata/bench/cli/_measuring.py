"""What `bench` and `tune` have in common: the options that choose cases, and progress."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opstrata.bench.cli._shared import errors
from opstrata.verify._errors import UsageError

if TYPE_CHECKING:
    from opstrata.bench._workloads.cases import TimedCase
    from opstrata.bench._workloads.plan import Request

Model = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A Hugging Face id, a folder or a config.json."),
]
Shape = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="KEY=N,N", help="Such as tokens=1,512. Repeats, for each key."),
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
        from opstrata.bench import _lookup
        from opstrata.bench._workloads.cases import shape_keys
        from opstrata.bench._workloads.model import model_sizes
        from opstrata.bench._workloads.plan import Request, ops_with_inputs
        from opstrata.bench._workloads.shapes import check_count, from_file, from_flags
        from opstrata.bench._workloads.workload import Workload
        from opstrata.verify._lookup import find_dtype

        _lookup.load_modules(self.load or ())
        ops = _lookup.find_ops(self.ops) if self.ops else []
        dtypes = list(dict.fromkeys(map(find_dtype, self.dtypes or ())))
        shapes = []
        if self.shape:
            shapes = from_flags(self.shape, shape_keys(ops or ops_with_inputs()))
        if self.shapes is not None:
            # One file may serve several ops, so it may have columns that these do not use.
            listed = from_file(self.shapes, shape_keys([*ops_with_inputs(), *ops]))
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
    from opstrata.verify._text import plain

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


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | str | None]) -> None:
    from opstrata.verify._files import check_writable, is_stream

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
