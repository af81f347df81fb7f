"""What a stretch of a run has shown, as plain data that can travel between processes."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import Any, TypeVar

from opstrata.emulator._base.findings import Hazard, finding_from_json, finding_to_json, hazard_key

_Item = TypeVar("_Item", bound=Hashable)

# The packages and modules whose lines are not the user's.
MACHINERY = frozenset(
    {"torch", "triton", "tokenspeed_triton", "opstrata.emulator", "opstrata.core"}
    | {"numpy", "_pytest", "pluggy", *sys.stdlib_module_names}
)


@dataclass(frozen=True)
class Gap:
    """Something that was `Unsupported`, and the line of the program that asked for it."""

    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.reason} (at {self.file}:{self.line})" if self.line else self.reason


def gap_here(reason: str, frame: FrameType | None = None) -> Gap:
    """A gap at the innermost line that is the program's own, on this stack or on `frame`'s."""
    frame = frame or inspect.currentframe()
    while frame is not None and _is_machinery(str(frame.f_globals.get("__name__"))):
        frame = frame.f_back
    return Gap(reason) if frame is None else Gap(reason, frame.f_code.co_filename, frame.f_lineno)


def _is_machinery(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in MACHINERY or ".".join(parts[:2]) in MACHINERY


@dataclass
class News:
    """Each list holds an item once, and `hazards` and `allowed_faults` hold a source line once.

    Attributes:
        launches: A count for each kernel's name.
        gaps: What was unsupported.
        fatal_gaps: The reasons of those on which a child process ended.
        hints: Advice, to be shown if the run fails.
    """

    launches: Counter[str] = field(default_factory=Counter)
    faults: list[Hazard] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    allowed_faults: list[Hazard] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    fatal_gaps: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    def add(self, other: "News") -> None:
        self.launches.update(other.launches)
        _add_new(self.faults, other.faults)
        _add_new(self.hazards, other.hazards, hazard_key)
        _add_new(self.allowed_faults, other.allowed_faults, hazard_key)
        _add_new(self.gaps, other.gaps)
        _add_new(self.fatal_gaps, other.fatal_gaps)
        _add_new(self.hints, other.hints)

    def to_json(self) -> dict[str, Any]:
        return {
            "launches": dict(sorted(self.launches.items())),
            "faults": [finding_to_json(each) for each in self.faults],
            "hazards": [finding_to_json(each) for each in self.hazards],
            "allowed_faults": [finding_to_json(each) for each in self.allowed_faults],
            "unsupported": [asdict(gap) for gap in self.gaps],
            "fatal_gaps": list(self.fatal_gaps),
            "hints": list(self.hints),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "News":
        return cls(
            launches=Counter(fields["launches"]),
            faults=[finding_from_json(each) for each in fields["faults"]],
            hazards=[finding_from_json(each) for each in fields["hazards"]],
            allowed_faults=[finding_from_json(each) for each in fields["allowed_faults"]],
            gaps=[Gap(**gap) for gap in fields["unsupported"]],
            fatal_gaps=list(fields["fatal_gaps"]),
            hints=list(fields["hints"]),
        )


def _add_new(
    known: list[_Item], items: list[_Item], key: Callable[[_Item], Hashable] = lambda item: item
) -> None:
    if not items:
        return
    keys = {key(item) for item in known}
    for item in items:
        if key(item) not in keys:
            keys.add(key(item))
            known.append(item)
