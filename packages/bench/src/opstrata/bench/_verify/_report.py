"""What a verification found."""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from opstrata.bench import _files
from opstrata.bench._lookup import short_name
from opstrata.bench._records import read_record

_ONLY_A_GPU = (
    "This ran on an emulator. Only a GPU can show the last bits of tensor cores and approximate "
    "math, and faults of the compiler. `opstrata compile` checks that a kernel builds."
)


@dataclass(frozen=True)
class Failure:
    """The smallest of the `count` cases that failed in one way."""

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

    def __str__(self) -> str:
        others = f"the smallest of {self.count} such cases" if self.count > 1 else "one case"
        lines = [
            f"{short_name(self.op)} {self.kernel} {self.dtype}: {self.kind}",
            self.message,
            f"case: {self.case} (seed {self.seed}; {others})",
            f"call: {self.arguments}",
            f"again: {self.command}",
        ]
        return "\n  ".join(line for line in lines if line != "call: ")


@dataclass(frozen=True)
class Result:
    """One kernel in one dtype and format. `declined` counts the cases not run, by reason."""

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

    @property
    def status(self) -> str:
        return "failed" if self.failures else "passed" if self.passed else "not checked"

    def __str__(self) -> str:
        failed, declined = sum(f.count for f in self.failures), sum(self.declined.values())
        if self.status == "not checked":
            outcome = f"NOT CHECKED: {max(self.declined, key=self.declined.__getitem__)}"
        else:
            outcome = (
                f"FAILED {failed} of {failed + self.passed}" if failed else f"passed {self.passed}"
            )
            outcome += f" case{'s' * (failed + self.passed != 1)}, {self.ran_on}"
            outcome += f"; {declined} not run" * bool(declined)
        format_ = f" ({self.format})" if self.format else ""
        return (
            f"{short_name(self.op)} {self.kernel} {self.dtype}{format_}".rstrip() + f": {outcome}"
        )


@dataclass(frozen=True)
class Report:
    """`str()` gives it as the command prints it."""

    results: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        """True if nothing failed, and each kernel ran on at least one case."""
        return bool(self.results) and not self.failures and not self.not_checked

    @property
    def failures(self) -> list[Failure]:
        return [failure for result in self.results for failure in result.failures]

    @property
    def not_checked(self) -> list[str]:
        """The kernels, each as "op kernel", that ran on no case."""
        ran = {(r.op, r.kernel) for r in self.results if r.status != "not checked"}
        missing = [r for r in self.results if (r.op, r.kernel) not in ran]
        return list(dict.fromkeys(f"{short_name(r.op)} {r.kernel}" for r in missing))

    def __bool__(self) -> bool:
        return self.ok  # So that `assert verify(...)` can fail.

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), self.details()])

    def details(self) -> str:
        """All that follows the line for each result."""
        # One bug fails every dtype alike, and once is enough to read.
        shown = {(f.op, f.kernel, f.kind): f for f in reversed(self.failures)}
        blocks = [str(failure) for failure in reversed(shown.values())]
        notes: dict[tuple[str, str], int] = {}
        for result in self.results:
            name = f"{short_name(result.op)} {result.kernel}"
            reasons = {} if result.status == "not checked" else result.declined
            for text, count in {**dict.fromkeys(result.notes, 0), **reasons}.items():
                notes[name, text] = notes.get((name, text), 0) + count
        lines = [f"{name}: {f'{n} not run: ' * bool(n)}{text}" for (name, text), n in notes.items()]
        lines += textwrap.wrap(_ONLY_A_GPU, 100) * any(r.interpreted for r in self.results)
        return "\n\n".join(["", *blocks, *["\n".join(lines)] * bool(lines), self._summary()])[1:]

    def _summary(self) -> str:
        kernels = {(result.op, result.kernel) for result in self.results}
        failed, unchecked = len({(f.op, f.kernel) for f in self.failures}), len(self.not_checked)
        counts = {
            "passed": len(kernels) - failed - unchecked,
            "failed": failed,
            "not checked": unchecked,
        }
        return "Kernels: " + (", ".join(f"{n} {word}" for word, n in counts.items() if n) or "none")

    def save(self, path: _files.PathLike) -> None:
        results = [{**asdict(result), "status": result.status} for result in self.results]
        _files.save(path, "verify", {"ok": self.ok, "results": results})

    @classmethod
    def load(cls, path: _files.PathLike) -> "Report":
        document: Mapping[str, Any] = _files.load(path, "verify")
        return read_record(cls, document, path)
