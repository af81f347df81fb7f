"""An estimate of a call's time on a GPU, as `EmulatedGpu.estimate` gives it."""

import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_MOST_STEPS_LISTED = 30  # One by one. A whole model has thousands.


class Bound(str, enum.Enum):
    """What a step's time comes from. Each is equal to its words, such as "tensor cores"."""

    MEMORY = "memory"
    L2 = "L2"
    TENSOR_CORES = "tensor cores"
    ISSUE = "instruction issue"
    SPILLS = "spills"
    LATENCY = "latency"
    FEW_PROGRAMS = "too few programs"
    TINY_PROGRAMS = "tiny programs"
    ATOMICS = "atomics"
    LAUNCH = "launch"
    HOST = "host"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class LineCost:
    """The traffic of one source line of a Triton kernel to one tensor, in the whole launch.

    Attributes:
        file: The source file.
        line: Its number.
        access: "load", "store" or "atomic".
        tensor: The name of the kernel's parameter.
        bytes: What its lanes ask for.
        wasted_sectors: How many more 32-byte sectors it touches than those bytes would fill.
        memory_bytes: What goes to or from memory for it, where no cache serves it.
    """

    file: str
    line: int
    access: str
    tensor: str
    bytes: int
    wasted_sectors: int
    memory_bytes: int


@dataclass(frozen=True)
class Step:
    """The estimate for one Triton launch or one of torch's ops.

    Attributes:
        name: The kernel's, or the op's, such as "aten::mm".
        us: Its time in microseconds, with its launch.
        bound: What most of that comes from.
        bytes: What it moves to and from memory.
        flops: Those of its matrix products.
        limits: The microseconds that each thing would take if there were no other.
        lines: For a Triton launch, the traffic of each source line.
        configs: For an autotuned kernel, each config with its estimate. The step has the best.
        doubts: What the estimate could not know, in words.
    """

    name: str
    us: float
    bound: Bound
    bytes: int = 0
    flops: int = 0
    limits: Mapping[Bound, float] = field(default_factory=dict)
    lines: tuple[LineCost, ...] = ()
    configs: Mapping[str, "Step"] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [_table_of_steps([self]), *_details(self), _doubts([self])]
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Cost:
    """The estimated time of a call's work on a GPU. Nothing in it was measured.

    Attributes:
        gpu: The GPU's name.
        steps: Each launch and op, in order.
        start_us: The part of the first step's time that goes once other work runs before it.
        bytes_per_us: What that GPU's memory sustains.
        flops_per_us: What its tensor cores sustain in bfloat16.
    """

    gpu: str
    steps: tuple[Step, ...]
    start_us: float
    bytes_per_us: float
    flops_per_us: float

    @property
    def us(self) -> float:
        """The whole time, in microseconds."""
        return sum((step.us for step in self.steps), 0.0)

    @property
    def bytes(self) -> int:
        """All that goes to and from memory."""
        return sum(step.bytes for step in self.steps)

    @property
    def flops(self) -> int:
        """Those of all its matrix products."""
        return sum(step.flops for step in self.steps)

    @property
    def bound(self) -> Bound | None:
        """That of the steps that take most of the time, or None if there are no steps."""
        times = dict.fromkeys((step.bound for step in self.steps), 0.0)
        for step in self.steps:
            times[step.bound] += step.us
        return max(times, key=times.__getitem__, default=None)

    @property
    def doubts(self) -> tuple[str, ...]:
        """Those of all the steps, each once and with its step's name."""
        return _named_doubts(self.steps)

    def __str__(self) -> str:
        if not self.steps:
            return f"Estimate for the {self.gpu}: the call gives the GPU no work"
        title = f"Estimate for the {self.gpu}: {self.us:,.1f} us"
        launches = [step for step in self.steps if step.lines]
        details = _details(max(launches, key=lambda step: step.us)) if launches else []
        parts = [title, _table_of_steps(self.steps), *details, _doubts(self.steps)]
        return "\n\n".join(filter(None, parts))


def _table_of_steps(steps: Sequence[Step]) -> str:
    if len(steps) > _MOST_STEPS_LISTED:
        steps = _summed_by_name_and_bound(steps)
    rows = [
        (step.name, str(step.bound), f"{step.us:,.1f}", _short(step.bytes), _short(step.flops))
        for step in steps
    ]
    return _aligned([("step", "bound", "us", "bytes", "flops"), *rows])


def _summed_by_name_and_bound(steps: Sequence[Step]) -> list[Step]:
    """The slowest first, each named with how many steps it stands for."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.name, step.bound].append(step)
    sums = [
        Step(
            f"{name} x {len(group):,}",
            sum(step.us for step in group),
            bound,
            sum(step.bytes for step in group),
            sum(step.flops for step in group),
        )
        for (name, bound), group in groups.items()
    ]
    return sorted(sums, key=lambda step: step.us, reverse=True)


def _details(step: Step) -> list[str]:
    tables = []
    if step.lines:
        rows = [
            (
                f"{Path(line.file).name}:{line.line}",
                f"{line.access} {line.tensor}",
                *map(_short, (line.bytes, line.wasted_sectors, line.memory_bytes)),
            )
            for line in step.lines
        ]
        header = step.name, "access", "bytes", "wasted sectors", "memory bytes"
        tables.append(_aligned([header, *rows]))
    if step.configs:
        configs = [
            (name, str(each.bound), f"{each.us:,.1f}") for name, each in step.configs.items()
        ]
        tables.append(_aligned([(f"config of {step.name}", "bound", "us"), *configs]))
    return tables


def _named_doubts(steps: Sequence[Step]) -> tuple[str, ...]:
    named = (f"{step.name}: {doubt}" for step in steps for doubt in step.doubts)
    return tuple(dict.fromkeys(named))


def _doubts(steps: Sequence[Step]) -> str:
    return "\n".join(f"In doubt: {doubt}" for doubt in _named_doubts(steps))


def _short(number: int) -> str:
    """To three digits, as in "67.1 M"."""
    rounded = float(f"{number:.3g}")
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if rounded >= 10**power:
            return f"{rounded / 10**power:g} {prefix}"
    return str(number)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first two columns hold words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        words = [cell.ljust(width) for cell, width in zip(row[:2], widths, strict=False)]
        numbers = [cell.rjust(width) for cell, width in zip(row[2:], widths[2:], strict=True)]
        lines.append("  ".join(words + numbers))
    return "\n".join(lines)
