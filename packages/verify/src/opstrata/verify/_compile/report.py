"""What cross-compiling found."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from opstrata.emulator import Cost
from opstrata.emulator.internal import BuiltLaunch
from opstrata.harness import files, writing
from opstrata.harness.text import aligned
from opstrata.verify._report.records import title_of

_HEADER = (
    "shape",
    "function",
    "registers",
    "spills",
    "shared",
    "resident",
    "fill",
    "loads",
    "tensor cores",
    "bytes",
    "estimated us",
    "bound",
)
_LEGEND = (
    "Registers are for each thread. Spills and shared memory are in bytes, and loads in bits. "
    "Resident programs are those that fit on one multiprocessor, and fill is the share of the "
    "multiprocessors that the grid gives a program. "
    "Bytes are those moved over the job's minimum, counted on the emulator, for a large call at "
    "a smaller shape. Shapes that share a build share a row. The estimate is of the whole call, "
    "and the bound is that of its slowest shape. Nothing here ran on a GPU."
)


@dataclass(frozen=True)
class Traffic:
    """The bytes that one call reads and writes, and the `minimum` that its job needs.

    `moved` counts once what several programs of a launch load, and `requested` each time.
    """

    moved: int
    requested: int
    minimum: int
    shape: dict[str, Any]  # Where it was counted.

    @property
    def ratio(self) -> float:
        return self.moved / self.minimum


@dataclass(frozen=True)
class Build:
    """One call of one kernel, for one target.

    `status` is "built", "failed" or "skipped". It `is_excluded` if it was skipped because the
    kernel's own requirement rules the target out.
    """

    op: str
    kernel: str
    target: str
    status: str
    reason: str | None = None
    dtype: str = ""
    format: str | None = None
    shape: dict[str, Any] = field(default_factory=dict)
    launches: tuple[BuiltLaunch, ...] = ()
    traffic: Traffic | None = None
    is_excluded: bool = False
    estimate: Cost | None = None
    why_no_estimate: str | None = None  # If the target has estimates.


@dataclass(frozen=True)
class CompileReport:
    """The builds of one run, which `is_stopped` if an error cut it short.

    `str()` gives them as `opstrata compile` does.
    """

    builds: tuple[Build, ...]
    is_stopped: bool = False

    @property
    def ok(self) -> bool:
        return not (self.failures or self.is_stopped or self.checked_nothing)

    @property
    def checked_nothing(self) -> bool:
        """Whether all was skipped, though some kernel is meant for a target."""
        meant = [build for build in self.builds if not build.is_excluded]
        return bool(meant) and all(build.status == "skipped" for build in meant)

    @property
    def failures(self) -> list[Build]:
        return [build for build in self.builds if build.status == "failed"]

    def __str__(self) -> str:
        return f"{self.table()}\n\n{self.summary()}"

    def table(self) -> str:
        blocks = [
            _block(f"{title_of(op, kernel)} for {target}", _grouped(builds))
            for (op, kernel, target), builds in itertools.groupby(self.builds, _heading)
        ]
        return "\n\n".join(blocks)

    def summary(self) -> str:
        counts = {
            s: sum(b.status == s for b in self.builds) for s in ("built", "failed", "skipped")
        }
        tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        legend = textwrap.fill(_LEGEND, 100) + "\n\n" if counts["built"] else ""
        text = f"{legend}Calls: {tally or 'none'}"
        if self.is_stopped:
            return f"{text}. The run was stopped before its end."
        if self.checked_nothing:
            return f"{text}. FAILED: nothing was built."
        return text

    def save(self, path: writing.PathLike) -> None:
        builds = [asdict(build) for build in self.builds]
        for build, saved in zip(self.builds, builds, strict=True):
            for launch, figures in zip(build.launches, saved["launches"], strict=True):
                figures["load_bits"] = launch.load_bits
            saved["shape"] = _plain(build.shape)
            if build.estimate is not None:
                saved["estimate"] |= {"us": build.estimate.us, "bound": build.estimate.bound}
            if build.traffic is not None:
                saved["traffic"] |= {
                    "ratio": build.traffic.ratio,
                    "shape": _plain(build.traffic.shape),
                }
        files.save(
            path, "compile", {"ok": self.ok, "is_stopped": self.is_stopped, "builds": builds}
        )


def _plain(shape: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v if isinstance(v, int | float | str | None) else repr(v) for k, v in shape.items()}


def _heading(build: Build) -> tuple[str, str, str]:
    return build.op, build.kernel, build.target


def _grouped(builds: Iterable[Build]) -> list[list[Build]]:
    """The builds that share a row: those with the same dtype, format, outcome and binaries."""
    groups: dict[Any, list[Build]] = {}
    for build in builds:
        binaries = tuple(launch.binary for launch in build.launches)
        groups.setdefault((build.dtype, build.format, build.reason, binaries), []).append(build)
    return list(groups.values())


def _block(title: str, groups: list[list[Build]]) -> str:
    """The table of one kernel for one target, and its footnotes."""
    firsts = [alike[0] for alike in groups]
    if all(b.status == "skipped" and b.reason == firsts[0].reason for b in firsts):
        return f"{title}: skipped: {firsts[0].reason}"
    formats = list(dict.fromkeys(b.format for b in firsts if b.format and b.launches))
    rows = [row for alike in groups for row in _rows(alike, formats)]
    lines = aligned([_HEADER, *rows], left=2) if rows else []
    lines += [f"[{number}] {text}" for number, text in enumerate(formats, 1)]
    warnings = []
    for build in firsts:
        for launch in build.launches:
            warnings += [f"ptxas warns of {launch.name}: {text}" for text in launch.warnings]
    lines += dict.fromkeys(warnings)
    lines += dict.fromkeys(line for alike in groups for line in _notes_on_estimate(alike))
    for build, alike in zip(firsts, groups, strict=True):
        if build.reason:
            status = build.status.replace("failed", "FAILED")
            lines.append(f"{status} {_label(alike)}: {build.reason}")
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ")


def _label(alike: list[Build]) -> str:
    """A size that differs within the group is given as its range."""
    words = [alike[0].dtype]
    for key, first in alike[0].shape.items():
        values = [build.shape.get(key, first) for build in alike]
        varies = all(type(value) is int for value in values) and len(set(values)) > 1
        words.append(f"{key}={min(values)}..{max(values)}" if varies else f"{key}={first}")
    return " ".join(words)


def _range_of_fill(launches: list[BuiltLaunch]) -> str:
    shares = sorted({math.ceil(100 * launch.fill) for launch in launches})
    return f"{shares[0]}%" if len(shares) == 1 else f"{shares[0]}..{shares[-1]}%"


def _slowest(alike: list[Build]) -> tuple[Build, Cost] | None:
    estimated = [(build, build.estimate) for build in alike if build.estimate is not None]
    return max(estimated, key=lambda pair: pair[1].us, default=None)


def _estimate_cells(alike: list[Build]) -> tuple[str, str]:
    if (slowest := _slowest(alike)) is None:
        return "-", "-"
    least = min(build.estimate.us for build in alike if build.estimate is not None)
    ends = dict.fromkeys(f"{us:.1f}" for us in (least, slowest[1].us))
    return "..".join(ends), str(slowest[1].bound)


def _notes_on_estimate(alike: list[Build]) -> list[str]:
    """An autotuner's configs at the slowest shape, and what could not be known."""
    notes = [f"no estimate: {build.why_no_estimate}" for build in alike if build.why_no_estimate]
    if (slowest := _slowest(alike)) is None:
        return notes
    build, cost = slowest
    for step in cost.steps:
        for config, tried in sorted(step.configs.items(), key=lambda pair: pair[1].us):
            place = f"{step.name} at {_label([build])} with {config}"
            notes.append(f"estimate of {place}: {tried.us:.1f} us, {tried.bound}")
    return notes + [f"estimate in doubt: {doubt}" for doubt in cost.doubts]


def _rows(alike: list[Build], formats: list[str]) -> list[tuple[str, ...]]:
    ratios = [build.traffic.ratio for build in alike if build.traffic]
    ratio = f"{max(ratios):.2f}x" if ratios else "-"
    label = _label(alike)
    if alike[0].format in formats:
        label += f" [{formats.index(alike[0].format) + 1}]"
    return [
        (
            "" if index else label,
            launch.name,
            str(launch.registers),
            str(launch.spill_bytes),
            str(launch.shared_bytes),
            str(launch.resident),
            _range_of_fill([build.launches[index] for build in alike]),
            str(launch.load_bits),
            ", ".join(launch.tensor_cores) or "-",
            *(() if index else (ratio, *_estimate_cells(alike))),
        )
        for index, launch in enumerate(alike[0].launches)
    ]
