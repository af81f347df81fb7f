"""The three kinds of news that the emulator gives: faults, hazards and unsupported code."""

import enum
from dataclasses import asdict, dataclass
from typing import Any


class Kind(enum.Enum):
    """What a `KernelFault` or a `Hazard` is about."""

    OUT_OF_BOUNDS = "out of bounds"
    OFFSET_OVERFLOW = "offset overflow"
    MISALIGNED = "misaligned"
    READ_ONLY = "read-only tensor"
    STALE_POINTER = "stale pointer"
    WRONG_DEVICE = "wrong device"
    RACE = "race"
    REPEATED_STORE = "repeated store"
    WEAK_ORDERING = "weak ordering"
    MISSING_BARRIER = "missing barrier"
    UNINITIALISED = "uninitialised value"
    UNDEFINED = "undefined value"
    DIVISION_BY_ZERO = "division by zero"
    FALSE_HINT = "false hint"
    ASSERTION = "assertion"
    GRID_LIMIT = "grid limit"
    COLLECTIVE_MISMATCH = "collective mismatch"
    MISSING_RANK = "missing rank"
    HANG = "hang"
    MISSING_WAIT = "missing wait"
    EARLY_REUSE = "early reuse"
    OVERWRITTEN_RESULT = "overwritten result"
    CONFIG_MISMATCH = "config mismatch"


@dataclass(frozen=True)
class Hazard:
    """Something that works on today's hardware by luck, or that is costly.

    Attributes:
        kind: What it is about.
        message: What happened, and what to do.
        kernel: The kernel's name.
        file: The source file of the line at fault.
        line: Its number, or 0 if no one line is at fault.
        program: The ids, on all three axes, of the first program that met it.
        tensor: The name of the kernel's parameter, if a tensor is involved.
        accesses: For a race, the two accesses, the earlier first: "load", "store" or "atomic".
    """

    kind: Kind
    message: str
    kernel: str
    file: str = ""
    line: int = 0
    program: tuple[int, ...] | None = None
    tensor: str | None = None
    accesses: tuple[str, ...] = ()

    def __str__(self) -> str:
        places = [self.kernel]
        if self.line:
            places.append(f"{self.file}:{self.line}")
        if self.program is not None:
            places.append(f"program {self.program}")
        return f"{self.kind.value}: {self.message} ({', '.join(places)})"


def hazard_key(hazard: Hazard) -> tuple[Kind, str, int]:
    """Hazards with the same key are listed once."""
    return hazard.kind, hazard.file or hazard.kernel, hazard.line


def finding_to_json(finding: Hazard) -> dict[str, Any]:
    program = None if finding.program is None else list(finding.program)
    plain = {"kind": finding.kind.name.lower(), "program": program}
    return {**asdict(finding), **plain, "accesses": list(finding.accesses)}


def finding_from_json(fields: dict[str, Any]) -> Hazard:
    program = None if fields["program"] is None else tuple(fields["program"])
    typed = {"kind": Kind[fields["kind"].upper()], "program": program}
    return Hazard(**{**fields, **typed, "accesses": tuple(fields["accesses"])})


class KernelFault(RuntimeError):
    """On the emulated GPU, a launch makes a memory error, races for its result, or hangs.

    It is raised at the launch, and has the same attributes as a `Hazard`. It is also recorded, so
    that the block or the test fails at its end even if the program swallowed it.
    """

    def __init__(self, finding: Hazard) -> None:
        super().__init__(str(finding))
        self._finding = finding
        self.kind = finding.kind
        self.message = finding.message
        self.kernel = finding.kernel
        self.file = finding.file
        self.line = finding.line
        self.program = finding.program
        self.tensor = finding.tensor
        self.accesses = finding.accesses

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelFault, (self._finding,)


def finding_of(fault: KernelFault) -> Hazard:
    return fault._finding


class Unsupported(Exception):
    """The emulator cannot run this, which says nothing about whether it is right.

    pytest skips the test, with the reason.
    """
