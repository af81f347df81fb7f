"""The ways in which a case can end, other than by passing."""

import enum
from dataclasses import dataclass, replace

# Notes that a conclusion repeats.
RANDOM = "it draws random numbers, so only its contract was checked"
JUDGED_AS_RANDOM = "it draws random numbers, so its values were judged by their distribution"
NOT_TRIED = "not tried: "


class Kind(enum.Enum):
    """What a failure or a hazard is about. Reports hold the values."""

    # The results.
    WRONG_VALUES = "wrong values"
    IMPRECISE = "imprecise"
    BIASED_ROUNDING = "biased rounding"
    UNWRITTEN_OUTPUT = "unwritten output"
    UNDEFINED_VALUES = "undefined values"
    LOST_NAN = "lost NaN"
    IGNORED_OPTION = "ignored option"
    WRONG_GRADIENT = "wrong gradient"
    WRONG_DISTRIBUTION = "wrong distribution"
    WRONG_SEEDING = "wrong seeding"
    # The contract.
    WRONG_SHAPE = "wrong shape"
    WRONG_DTYPE = "wrong dtype"
    WRONG_DEVICE = "wrong device"
    WRONG_STRIDES = "wrong strides"
    CHANGED_INPUT = "changed input"
    ALIASING = "aliasing"
    STATE = "state between calls"
    COMPILED = "compiled"
    CUDA_GRAPH = "CUDA graph"
    # The call did not return.
    ERROR = "error"
    REFUSED_LAYOUT = "refused layout"
    CRASH = "crash"
    HANG = "hang"
    # What the emulator sees.
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    STALE_POINTER = "stale pointer"
    RACE = "race"
    OVERLAPPING_WRITES = "overlapping writes"
    LAUNCH_LIMIT = "launch limit"
    REPEATED_STORE = "repeated store"
    WEAK_ORDERING = "weak ordering"
    MISSING_BARRIER = "missing barrier"
    UNINITIALISED_VALUE = "uninitialised value"
    UNDEFINED_VALUE = "undefined value"
    DIVISION_BY_ZERO = "division by zero"
    FALSE_HINT = "false hint"
    MISSING_WAIT = "missing wait"
    EARLY_REUSE = "early reuse"
    OVERWRITTEN_RESULT = "overwritten result"
    COLLECTIVE_MISMATCH = "collective mismatch"
    MISSING_RANK = "missing rank"
    CONFIG_MISMATCH = "config mismatch"
    # What is only ever a hazard.
    HOST_SYNC = "host sync"
    RECOMPILATION = "recompilation"
    TF32 = "tf32"
    UNCHECKED_SHAPE = "unchecked shape"
    MISSING_GRADIENT = "missing gradient"
    FLOAT64_ARGUMENT = "float64 argument"
    BATCH_VARIANCE = "batch variance"


class Raised(enum.Enum):
    """Where the error behind a fault came from."""

    ON_PURPOSE = enum.auto()  # A `raise`, an `assert` or a `tl.static_assert` of the kernel's own.
    BY_A_LIBRARY = enum.auto()  # torch, Triton or Python itself, on the host.
    BY_THE_COMPILER = enum.auto()
    FOR_A_SMALL_DOT = enum.auto()  # The compiler, since a `tl.dot` is below its least size.


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a call, or hazardous.

    Attributes:
        kind: What it is about.
        message: What happened.
        place: The source line at fault, as "file.py:12", if it is known.
        element: The name and the index of the first wrong element of the results, if any.
        raised: For an error on the host that may be a way to decline the call, where it came from.
        is_past_int32: Whether it shows only once a tensor has over 2^31 elements.
    """

    kind: Kind
    message: str
    place: str = ""
    element: tuple[str, tuple[int, ...]] | None = None
    raised: Raised | None = None
    is_past_int32: bool = False

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.message}"


class Failed(Exception):
    """The kernel is at fault."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault

    def under(self, circumstances: str) -> "Failed":
        """The same failure, said to have come about so. It is no way to decline a call."""
        message = f"{circumstances}, {self.fault.message}"
        return Failed(replace(self.fault, message=message, raised=None))


class Invalid(Exception):
    """The case is no call that the kernel is meant to serve, so it is dropped and not counted."""


class NotRun(Exception):
    """The kernel declines the case, or it would cost too much. It is counted, with this reason."""


class TooLarge(NotRun):
    """The emulator would take too long."""

    def __init__(self) -> None:
        super().__init__("too large to emulate")


class NotChecked(NotRun):
    """This machine cannot run what the kernel does in this case, so the kernel cannot pass."""
