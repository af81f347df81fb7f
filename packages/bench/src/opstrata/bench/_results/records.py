"""What a benchmark measured."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opstrata.bench._results.ratios import paired_ratio
from opstrata.bench._results.timing import Timing
from opstrata.emulator import Cost

EAGER = "eager"
COMPILED = "torch.compile"


@dataclass(frozen=True)
class Row:
    """One contender in one case.

    Attributes:
        name: A kernel's name, or one such as "eager".
        role: Whether it is one of the op's kernels, torch's way, or another library's.
        status: "wrong" if it failed its check or raised, and "skipped" if it could not run.
        note: Why it is not "ok", or a remark on its time.
        selected: Whether a plain call of the op runs it.
        timing: Its times, if it is "ok".
    """

    name: str
    role: Literal["kernel", "baseline", "peer"]
    status: Literal["ok", "wrong", "skipped"]
    note: str = ""
    selected: bool = False
    timing: Timing | None = None


@dataclass(frozen=True)
class CaseResult:
    """One op at one dtype and shape, with all its contenders.

    Attributes:
        op: The op's full name.
        dtype: Such as "bfloat16".
        label: The shape in words.
        shape: The generator's sizes.
        tokens: The token count by which a profile would match the call.
        count: How often a workload made this call, and otherwise 1.
        bytes: The least that the job must read and write.
        operations: Its arithmetic, or 0 if that is not known.
        copy_gbps: The bandwidth of a plain copy, as a ceiling.
        control: On a CPU, the times of fixed work in the same rounds, by name.
        rows: The contenders.
        was_busy: Whether the process lacked its cores. Then its times give no rate and no ratio.
        estimates: On a GPU that has them, by a contender's name. They are shown, and never saved.
    """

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
    was_busy: bool = False
    estimates: dict[str, Cost] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if min(self.tokens, self.count, self.bytes, self.operations, self.copy_gbps or 0) < 0:
            raise ValueError(f"{self.op} {self.label} has a count or a rate below zero")

    @property
    def key(self) -> tuple[str, str, str]:
        """What two runs' results for the same case have in common."""
        return self.op, self.dtype, self.label

    def row(self, name: str, role: str = "kernel") -> Row | None:
        """The contender with this name and role, if there is one."""
        return next((row for row in self.rows if (row.name, row.role) == (name, role)), None)

    def gbps(self, row: Row) -> float | None:
        """`bytes` over the row's median time, in GB/s. None if it has no time to trust."""
        if row.timing is None or self.was_busy:
            return None
        return self.bytes / row.timing.median_us / 1e3

    def estimated_us(self, row: Row) -> float | None:
        """What the row's time should be by its estimate, back to back as it is timed."""
        cost = self.estimates.get(row.name)
        return cost.us - cost.start_us if cost is not None and cost.steps else None

    def share_of_copy(self, row: Row) -> float | None:
        """The row's bandwidth as a share of `copy_gbps`, if both are known."""
        gbps = self.gbps(row)
        return gbps / self.copy_gbps if gbps is not None and self.copy_gbps else None

    def speedup(self, row: Row, baseline: str) -> float | None:
        """The median, over the rounds, of this baseline's time over the row's, if both have one."""
        other = self.row(baseline, "baseline")
        if self.was_busy or row.timing is None or other is None or other.timing is None:
            return None
        return paired_ratio(other.timing, row.timing).median


@dataclass(frozen=True)
class Measurements:
    """The cases of one run, with the hardware and versions that they were measured on.

    `Results` adds printing and saving to this.
    """

    cases: tuple[CaseResult, ...]
    hardware: dict[str, Any]
    versions: dict[str, Any]
    notes: tuple[str, ...] = ()
