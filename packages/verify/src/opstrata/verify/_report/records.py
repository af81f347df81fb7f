"""The records of what was found: a failure, a hazard, and one kernel's result in one dtype."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opstrata.harness import writing
from opstrata.harness.errors import UsageError
from opstrata.harness.text import counted, plain, short_name
from opstrata.verify._assumptions import phrased

FUNCTION = "function"  # In place of a kernel's name, for a plain function.


@dataclass(frozen=True)
class Finding:
    """What a `Failure` and a `Hazard` have in common. `Failure` lists the attributes."""

    op: str
    kernel: str
    dtype: str
    kind: str
    message: str
    case: str
    arguments: str
    seed: int
    count: int
    command: str
    place: str = ""
    assumes: tuple[str, ...] = ()

    def __str__(self) -> str:
        heading = f"hazard: {self.kind}" if isinstance(self, Hazard) else self.kind
        if self.assumes:
            heading += f", since it assumes {phrased(self.assumes)}"
        others = f"the simplest of {self.count} such cases" if self.count > 1 else "one case"
        lines = [
            f"{title_of(self.op, self.kernel)} {self.dtype}: {heading}",
            self.message,
            f"case: {self.case} (seed {self.seed}; {others})",
        ]
        if self.arguments:
            lines.append(f"call: {self.arguments}")
        return "\n  ".join(map(plain, [*lines, f"again: {self.command}"]))

    def save_script(self, path: str | os.PathLike[str]) -> None:
        """Write a Python program that repeats this, and exits with 1 until it is mended.

        It imports the kernel from its module. What cannot be imported, such as a lambda or the
        functions of a running script, is copied into it, and so are the example's tensors.

        Args:
            path: Where to write it.

        Raises:
            ValueError: If this was read from a file, if a function's source cannot be found, or if
                the path cannot be written.
        """
        if "_script" not in vars(self):
            raise UsageError(f"only a fresh report can write a script; run: {self.command}")
        writing.write_text(path, vars(self)["_script"]())

    def _keep_script(self, write: Callable[[], str]) -> None:
        """Not as a field: it holds live functions, which no file or other process can take."""
        object.__setattr__(self, "_script", write)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_script"}


@dataclass(frozen=True)
class Failure(Finding):
    """A way in which a kernel is wrong, with the simplest case that shows it.

    Attributes:
        op: The name of the op or the function.
        kernel: The kernel's name, or "function" or "overload".
        dtype: The dtype that was tried, such as "bfloat16".
        kind: A few words that classify it, such as "wrong values" or "host sync".
        message: What happened.
        case: The case's text, which `case=` takes.
        arguments: The dtypes, shapes and strides of the call, and its options.
        seed: The seed of the inputs.
        count: How many cases showed it.
        command: What to type to run this case again.
        place: The source line at fault, as "file.py:12", if it is known.
        assumes: What the kernel takes for granted, as `assume=` takes it, if that is the cause.
    """


@dataclass(frozen=True)
class Hazard(Finding):
    """Something that works by luck, or that is costly. The attributes are those of a `Failure`."""


@dataclass(frozen=True)
class Result:
    """One kernel in one dtype and format.

    Attributes:
        op: The name of the op or the function.
        kernel: The kernel's name, or "function" or "overload".
        dtype: The dtype that was tried.
        format: The format's signature, if it says more than the dtype.
        ran_on: The device in words, such as "emulated as NVIDIA H100".
        interpreted: Whether a GPU was stood in for.
        passed: How many cases passed.
        failures: One for each way in which it failed.
        declined: How many cases were not run, by reason.
        notes: What else to know of how it was checked.
        hazards: One for each kind and source line.
        unchecked: Why this machine could not run some cases. Then the kernel has not passed.
        assumed: What the caller said it may assume.
        assumes: What its failures show that it assumes too, as `assume=` takes it.
        refuses: The calls that a plain function declined by raising, in words.
        has_reference: False if its values were compared only with its own.
        launched_nothing: True for a GPU's kernel that launched no Triton kernel in any case.
    """

    op: str
    kernel: str
    dtype: str
    format: str | None = None
    ran_on: str = ""
    interpreted: bool = False
    passed: int = 0
    failures: tuple[Failure, ...] = ()
    declined: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    unchecked: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    assumes: tuple[str, ...] = ()
    refuses: tuple[str, ...] = ()
    has_reference: bool = True
    launched_nothing: bool = False

    @property
    def status(self) -> str:
        """One of "passed", "failed" and "not checked"."""
        if self.failures:
            return "failed"
        return "passed" if self.passed and not self.unchecked else "not checked"

    def __str__(self) -> str:
        name = f"{title_of(self.op, self.kernel)} {self.dtype}".rstrip()
        if self.format:
            name += f" ({self.format})"
        if self.status == "not checked":
            return plain(f"{name}: NOT CHECKED: {why_not_checked([self])}")
        if failed := sum(failure.count for failure in self.failures):
            outcome = f"FAILED {failed} of {counted(failed + self.passed, 'case')}"
        else:
            outcome = f"passed {counted(self.passed, 'case')}"
        outcome += f", {self.ran_on}"
        if not_run := sum(self.declined.values()):
            outcome += f"; {not_run} not run"
        return plain(f"{name}: {outcome}")


def title_of(op: str, kernel: str) -> str:
    return short_name(op) if kernel == FUNCTION else f"{short_name(op)} {kernel}"


def why_not_checked(results: Sequence[Result]) -> str:
    unchecked = [reason for each in results for reason in each.unchecked]
    declined = {reason: count for each in results for reason, count in each.declined.items()}
    reason = unchecked[0] if unchecked else max(declined, key=declined.__getitem__, default="")
    others = sum(each.passed for each in results)
    if not others:
        return reason
    return f"{reason}; it was right in {counted(others, 'case')} that could run"
