"""`opstrata info`, `list` and `explain`."""

import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from opstrata.bench.cli import _measuring as options
from opstrata.harness.command.options import (
    Device,
    Dtypes,
    Json,
    Load,
    Ops,
    Shape,
    check_outputs,
    console,
)
from opstrata.harness.errors import UsageError

Platform = Annotated[
    str | None,
    typer.Option("--platform", metavar="NAME", help="Answer for h100, mi300x, cuda and so on."),
]
Profile = Annotated[
    Path | None, typer.Option("--profile", metavar="PATH", help="Load this profile first.")
]


def info(device: Device = None, json: Json = None) -> None:
    """Show the hardware, the versions and the settings that opstrata sees."""
    from opstrata.harness import files, machine
    from opstrata.harness.lookup import find_device
    from opstrata.harness.text import aligned, plain

    check_outputs([json], ())
    hardware = machine.hardware(find_device(device))
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    settings = {name: value for name, value in os.environ.items() if name.startswith("OPSTRATA_")}
    shown = {**hardware, **machine.versions(), "C++ compiler": compiler or "none found", **settings}
    rows = []
    for name, value in shown.items():
        if name.endswith("_bytes") and value:
            size = f"{value / 2**20:,.0f} MiB" if value >= 2**23 else f"{value / 2**10:,.0f} KiB"
            rows.append([name.removesuffix("_bytes"), size])
        elif isinstance(value, list):
            rows.append([name, ("." if name == "arch" else " ").join(map(str, value))])
        elif value is not None:
            rows.append([name, plain(value)])
    console.print(*aligned(rows, left=2), sep="\n", soft_wrap=True)
    if json is not None:
        files.save(json, "info", {"hardware": hardware, "compiler": compiler, "settings": settings})


def list_(ops: Ops = None, load: Load = None, json: Json = None) -> None:
    """List the ops, their kernels from the highest priority down, and their shape keys."""
    from opstrata.harness import files
    from opstrata.harness.calls.case import shape_keys
    from opstrata.harness.loading import load_modules
    from opstrata.harness.lookup import find_ops, has_generator
    from opstrata.harness.text import aligned, plain, short_name

    check_outputs([json], load or ())
    load_modules(load or ())
    listed, rows = [], [["op", "kernels", "shape keys"]]
    for op in find_ops(ops):
        keys = list(shape_keys([op])) if has_generator(op) else []
        schema = str(op.signature)
        listed.append({"op": op.name, "signature": schema, "kernels": [*op.kernels], "keys": keys})
        rows.append(
            [short_name(op.name), plain(" ".join(op.kernels)), plain(" ".join(keys) or "-")]
        )
    console.print(*aligned(rows, left=3), sep="\n", soft_wrap=True)
    if json is not None:
        files.save(json, "list", {"ops": listed})


def explain(
    ops: Ops = None,
    platform: Platform = None,
    dtypes: Dtypes = None,
    shape: Shape = None,
    model: options.Model = None,
    profile: Profile = None,
    device: Device = None,
    load: Load = None,
    json: Json = None,
) -> None:
    """Show which kernel a call would run, and why each other one would not."""
    import torch

    from opstrata.bench._workloads.cases import from_shapes, why_unsized
    from opstrata.bench._workloads.plan import ops_with_inputs
    from opstrata.core import load_profile
    from opstrata.harness import files
    from opstrata.harness.calls.memory import too_large
    from opstrata.harness.lookup import find_device
    from opstrata.harness.text import plain
    from opstrata.platforms import use_platform

    check_outputs([json], [profile, model, *(load or ())])
    request = options.CaseOptions(ops, load, None, dtypes, model, shape).parse()
    where = find_device(device)
    cases = []
    for op in request.ops or ops_with_inputs():
        if reason := why_unsized(op, request.shapes, request.model):
            console.print(plain(f"Left out: {reason}."), soft_wrap=True)
        for dtype in request.dtypes or [torch.bfloat16]:
            cases += from_shapes(op, dtype, request.shapes or [{}], request.model)
    answers = []
    try:
        with nullcontext() if platform is None else use_platform(platform):
            if profile is not None:
                load_profile(profile)
            for case in cases:
                # Another platform's shapes may not fit in this one's memory.
                outline = case.outline if platform not in (None, "cpu") else None
                if outline is None and (problem := too_large(case, where)):
                    raise UsageError(problem)
                found = case.op.explain(**(outline[0] if outline else case.arguments(where)))
                lines = [str(case), *(f"  {line}" for line in str(found).splitlines())]
                console.print(*map(plain, lines), sep="\n", soft_wrap=True)
                facts = {"op": found.op, "case": str(case), "platform": found.platform.name}
                verdict = {"selected": found.selected, "decided_by": found.decided_by}
                answers.append({**facts, **verdict, "reasons": dict(found.reasons)})
    except (ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    if json is not None:
        files.save(json, "explain", {"explanations": answers})
