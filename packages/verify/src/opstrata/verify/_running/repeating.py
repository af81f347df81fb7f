"""How to run one case again: as a command or a call to type, and as a script."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from opstrata.emulator import is_emulated
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import generator_for, shapes_for
from opstrata.harness.tensors import shares_memory
from opstrata.harness.text import dtype_name, plain, short_name
from opstrata.verify._assumptions import spelled
from opstrata.verify._report.records import Finding
from opstrata.verify._report.source import SourceWriter, innermost
from opstrata.verify._running.job import FLOATS, Job, Variant

_SCRIPT = '''"""{about}
"""

{definitions}

report = verify(
{arguments}
)
print(report)
is_still_there = any(hazard.kind == {kind!r} for hazard in report.hazards)
raise SystemExit(1 if is_still_there or not report.ok else 0)
'''


def command_for(job: Job, variant: Variant, case: str) -> str:
    """A command line, or a call from Python if only that can name the inputs."""
    if job.flags is None and (job.example is not None or job.assumptions.conditions):
        return _call_for(job, variant, case)
    words = ["opstrata", "verify"]
    if job.kernel is not None:  # A function's name is among the flags.
        words += [short_name(job.subject.name), "--kernel", job.kernel_name]
    if job.flags is not None:
        words += job.flags
    else:
        words += _loads(job, variant)
        for word in spelled(job.assumptions.named):
            words += ["--assume", word]
    if job.is_strict:
        words.append("--strict")
    if variant.dtype in FLOATS:
        words += ["--dtype", dtype_name(variant.dtype)]
    words += ["--device", str(job.device), "--seed", str(job.seed), "--case", case]
    return shlex.join(words)


def _call_for(job: Job, variant: Variant, case: str) -> str:
    subject = job.subject
    if job.kernel is not None:
        parts = [repr(subject.name), repr(job.kernel.name)]
    elif subject.function is None:
        parts = [f"torch.ops.{subject.overload}"]
    else:
        parts = [subject.name if subject.name.replace(".", "_").isidentifier() else "function"]
    if job.example is not None:
        parts.append("example=example")
    if subject.op is None and subject.reference is not None:
        parts.append("reference=reference")
    if job.assumptions.conditions:
        parts.append("assume=assume")
    elif words := spelled(job.assumptions.named):
        parts.append(f"assume={words!r}")
    return f"verify({', '.join([*parts, *_settings(job, variant, case)])})"


def _settings(job: Job, variant: Variant, case: str) -> list[str]:
    settings = ["strict=True"] if job.is_strict else []
    if variant.dtype in FLOATS:
        settings.append(f"dtype=torch.{dtype_name(variant.dtype)}")
    return [*settings, f"seed={job.seed}", f"case={case!r}"]


def _loads(job: Job, variant: Variant) -> list[str]:
    """The `--load` flags for the modules that define an op, its kernel and its generator."""
    assert job.subject.op is not None
    assert job.kernel is not None
    parts = (job.subject.op.reference, job.kernel.function, _generator_class(job, variant))
    flags = []
    for name in dict.fromkeys(getattr(innermost(part), "__module__", "") for part in parts):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is None or name.startswith("opstrata."):
            continue
        # A module of a package may import its siblings, which loading by file would break.
        is_in_package = (Path(file).parent / "__init__.py").exists() and name != "__main__"
        flags += ["--load", name if is_in_package else min(file, os.path.relpath(file), key=len)]
    return flags


def _generator_class(job: Job, variant: Variant) -> type:
    assert job.subject.op is not None
    signature = variant.signature
    return type(generator_for(job.subject.op, variant.dtype, "cpu", format_signature=signature))


def script_for(job: Job, variant: Variant, finding: Finding) -> str:
    """A program that prints the finding, and exits with 1 for as long as it is there.

    Raises:
        UsageError: If the source of a function that it needs cannot be found.
    """
    if job.calls:
        raise UsageError(f"a workload's call has no script; repeat it with: {finding.command}")
    writer, subject = SourceWriter(), job.subject
    if job.kernel is not None:
        parts = [_op(writer, job, variant), repr(job.kernel.name)]
    elif subject.function is None:
        parts = [writer.expression(subject.overload)]
    else:
        parts = [writer.expression(subject.function)]
    if subject.op is None and subject.reference is not None:
        parts.append(f"reference={writer.expression(subject.reference)}")
    if job.example is not None:
        example = _example_as_given(job)
        if shares_memory(job.example):  # Saved one by one, its tensors would no longer do so.
            parts.append(f"example={writer.unpickling(example)}")
        else:
            parts.append(f"example={writer.define('example', example)}")
    if words := spelled(job.assumptions.named):
        parts.append(f"assume={words!r}")
    parts += [f"device={str(job.device)!r}", *_settings(job, variant, finding.case)]

    about = [
        plain(line).replace("\\", "\\\\").replace('"', "'") for line in str(finding).split("\n")
    ]
    about = about[:-1]  # The last line is the other way to repeat it.
    if is_emulated():
        about += ["", "Run it on an emulated GPU: python -m opstrata.emulator SCRIPT"]
    return _SCRIPT.format(
        about="\n".join(about),
        definitions=writer.text(imports=["import torch", "from opstrata.verify import verify"]),
        arguments="\n".join(f"    {part}," for part in parts),
        kind=finding.kind,
    )


def _example_as_given(job: Job) -> Any:
    """By position or by keyword, as it takes for a plain function and its reference to agree."""
    assert job.example is not None
    bound = job.subject.signature.bind(**job.example)
    defaults = {name: each.default for name, each in job.subject.signature.parameters.items()}
    is_all_default = all(value is defaults[name] for name, value in bound.kwargs.items())
    return bound.args if is_all_default else dict(job.example)


def _op(writer: SourceWriter, job: Job, variant: Variant) -> str:
    """Define the op, its kernel and its generator, where importing does not."""
    op, kernel = job.subject.op, job.kernel
    assert op is not None
    assert kernel is not None
    name = repr(op.name) if writer.imports_home_of(op.reference) else writer.expression(op)
    if not writer.imports_home_of(kernel.function):
        options = {"platform": kernel.platform, "formats": kernel.formats or None}
        options |= {"when": kernel.when, "prepare": kernel.prepare}  # type: ignore[dict-item]
        given = [f"{key}={writer.expression(each)}" for key, each in options.items() if each]
        register = f"kernel({', '.join([repr(kernel.name), *given])})"
        function = writer.expression(kernel.function)
        writer.add_import("from opstrata.core import get_op")
        writer.add_statement(
            f"if {kernel.name!r} not in get_op({op.name!r}).kernels:\n"
            f"    get_op({op.name!r}).{register}({function})"
        )
    if job.example is None and not writer.imports_home_of(_generator_class(job, variant)):
        family_and_mode = ", ".join(map(repr, op.name.split("::")))
        generator = writer.expression(_generator_class(job, variant))
        writer.add_import("from opstrata import signatures")
        writer.add_statement(f"signatures.set_input_generator({family_and_mode}, {generator})")
        shapes = writer.expression(shapes_for(op))
        writer.add_statement(f"signatures.set_standard_shapes({family_and_mode}, {shapes})")
    return name
