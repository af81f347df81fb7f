"""What a benchmark measured."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

EAGER = "eager"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call: the median, the quartiles and the least of `samples` batches.

    On a GPU these are the device's times, and `host_us` is what the CPU spends to launch a call.
    """

    median_us: float
    low_us: float
    high_us: float
    min_us: float
    samples: int
    host_us: float | None = None

    def __post_init__(self) -> None:
        if not min(self.median_us, self.low_us, self.high_us, self.min_us) > 0:
            raise ValueError(f"a time must be above zero, and {self} has one that is not")

    @classmethod
    def of(cls, times_us: Sequence[float], host_us: float | None = None) -> "Timing":
        low, median, high = statistics.quantiles(times_us, n=4, method="inclusive")
        return cls(median, low, high, min(times_us), len(times_us), host_us)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        return (self.high_us - self.low_us) / 2 / self.median_us


@dataclass(frozen=True)
class Row:
    """One contender in one case. Only an "ok" one has a timing; `note` says why another has not."""

    name: str
    role: Literal["kernel", "baseline", "peer"]
    status: Literal["ok", "wrong", "skipped"]
    note: str = ""
    selected: bool = False
    timing: Timing | None = None


@dataclass(frozen=True)
class CaseResult:
    """`copy_gbps` is the ceiling. `control` timed fixed work, to show how fast the machine was."""

    op: str
    dtype: str
    label: str
    shape: dict[str, Any]
    tokens: int
    count: int
    bytes: int
    operations: int
    copy_gbps: float | None
    control: dict[str, Timing]
    rows: tuple[Row, ...]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.dtype, self.label

    def row(self, name: str, role: str = "kernel") -> Row | None:
        return next((row for row in self.rows if (row.name, row.role) == (name, role)), None)

    def gbps(self, row: Row) -> float | None:
        return self.bytes / row.timing.median_us / 1e3 if row.timing else None

    def share_of_copy(self, row: Row) -> float | None:
        gbps = self.gbps(row)
        return gbps / self.copy_gbps if gbps is not None and self.copy_gbps else None

    def speedup(self, row: Row, baseline: str) -> float | None:
        other = self.row(baseline, "baseline")
        if row.timing is None or other is None or other.timing is None:
            return None
        return other.timing.median_us / row.timing.median_us


@dataclass(frozen=True)
class Measurements:
    """The cases of one run, with the hardware and versions that they were measured on.

    `Results` adds printing and saving to this.
    """

    cases: tuple[CaseResult, ...]
    hardware: dict[str, Any]
    versions: dict[str, Any]
    notes: tuple[str, ...] = ()
