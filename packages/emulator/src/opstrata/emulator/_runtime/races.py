"""Two pieces of work that nothing orders, and how to say so. The device finds them."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opstrata.emulator._base.findings import Hazard, Kind

# Streams from this number on are NCCL's own.
FIRST_COLLECTIVE_STREAM = 2**20


class Mode(enum.IntEnum):
    """How memory is touched. A rewrite is a write that leaves it as it was."""

    READ = 0
    WRITE = 1
    REWRITE = 2
    ATOMIC = 3


class Cause(enum.IntEnum):
    """What lets the two sides of a race meet."""

    STREAMS = 0
    HOST = 1
    REUSE = 2
    DEPENDENT_LAUNCH = 3
    SHARED_POOL = 4


class Excuse(enum.IntEnum):
    """Why a race is only a hazard."""

    NONE = 0
    SAME_VALUES = 1
    OTHER_SIZE = 2
    DROPPED_RESULT = 3
    OTHER_RANK = 4


class Stream(NamedTuple):
    """A GPU's index, and a stream's raw handle."""

    device: int
    handle: int

    @property
    def is_collective(self) -> bool:
        return self.handle >= FIRST_COLLECTIVE_STREAM

    def __str__(self) -> str:
        if self.is_collective:
            name = "NCCL's stream"
        elif self.handle:
            name = f"stream {self.handle:#x}"
        else:
            name = "the default stream"
        return f"{name} of cuda:{self.device}" if self.device else name


class Line(NamedTuple):
    """A line of the user's Python."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


@dataclass(frozen=True)
class Side:
    """What one piece of work, or the host, does in a race.

    Attributes:
        work: The kernel, op or collective, or None for the host.
        tensor: The name of its parameter, or None for a result.
        mode: How it touches that.
        stream: For a graph's step, the stream on which it was captured, if that is not the graph's
            main one. None for the host.
        line: Where it was asked for.
        caller: The line that called that one, or that replayed the graph.
        is_replayed: Whether it is a graph's step.
    """

    work: str | None
    tensor: str | None
    mode: Mode
    stream: Stream | None
    line: Line | None
    caller: Line | None
    is_replayed: bool

    def __str__(self) -> str:
        places = []
        if self.stream is not None:
            places.append(f"on {self.stream}")
        if self.line is not None:
            places.append(f"at {self.line}")
        if self.caller is not None:
            joint = "in the graph replayed at" if self.is_replayed else "called from"
            places.append(f"{joint} {self.caller}")
        return f"{self.work or 'the host'} ({', '.join(places)})" if places else "the host"

    @property
    def verb(self) -> str:
        return {Mode.READ: "reads", Mode.ATOMIC: "updates"}.get(self.mode, "writes")


@dataclass(frozen=True)
class Race:
    """`earlier` and `later` are in the program's order."""

    cause: Cause
    excuse: Excuse
    earlier: Side
    later: Side

    @property
    def is_fault(self) -> bool:
        return self.excuse == Excuse.NONE


_KINDS = {Cause.REUSE: Kind.EARLY_REUSE, Cause.SHARED_POOL: Kind.OVERWRITTEN_RESULT}
_ACCESSES = {Mode.READ: "load", Mode.WRITE: "store", Mode.REWRITE: "store", Mode.ATOMIC: "atomic"}
_EXCUSES = {
    Excuse.NONE: "",
    Excuse.SAME_VALUES: " (the write leaves the values as they were)",
    Excuse.OTHER_SIZE: " (it does not fit there, so they meet only if free blocks are joined)",
    Excuse.DROPPED_RESULT: " (that download is freed unread)",
    Excuse.OTHER_RANK: " (which is safe only if another rank has waited for a later collective)",
}


def describe(race: Race) -> Hazard:
    earlier, later = race.earlier, race.later
    # Any later tensor may get freed memory, so there it is the earlier side that must be mended.
    blamed, other = (earlier, later) if race.cause == Cause.REUSE else (later, earlier)
    line = blamed.line or other.line or Line("", 0)
    return Hazard(
        _KINDS.get(race.cause, Kind.MISSING_WAIT),
        f"{_what_happens(race)}{_EXCUSES[race.excuse]}; {_mend(race)}",
        blamed.work or other.work or "",
        line.file,
        line.number,
        tensor=blamed.tensor,
        accesses=(_ACCESSES[earlier.mode], _ACCESSES[later.mode]),
    )


def _what_happens(race: Race) -> str:
    earlier, later = race.earlier, race.later
    access = f"{later} {later.verb} {later.tensor or 'a tensor'}"
    if race.cause == Cause.HOST:
        return f"{later} {later.verb} pinned memory that {earlier} {earlier.verb}, with no wait"
    if race.cause == Cause.REUSE:
        freed = earlier.tensor or "a result"
        return (
            f"{access}, which the allocator may place where a freed tensor was, while {earlier} "
            f"still {earlier.verb} that as {freed}"
        )
    if race.cause == Cause.DEPENDENT_LAUNCH:
        return f"{access} ahead of gdc_wait, while {earlier} still {earlier.verb} those bytes"
    if race.cause == Cause.SHARED_POOL:
        return f"{access}, a graph's result that {earlier} has overwritten through their one pool"
    return f"{access} with no wait for {earlier}, which {earlier.verb} the same bytes"


def _mend(race: Race) -> str:
    first, second = race.earlier.stream, race.later.stream
    if race.cause == Cause.HOST:
        return "record an event after that work, and call event.synchronize() before this line"
    if race.cause == Cause.DEPENDENT_LAUNCH:
        return "call tl.extra.cuda.gdc_wait() first, or launch without launch_pdl"
    if race.cause == Cause.SHARED_POOL:
        return (
            "clone the result before the other graph is replayed, replay them in the order of "
            "their capture, or give each its own pool"
        )
    assert first is not None
    if first.is_collective:
        return f"call wait() on the collective's work first, with {second} current"
    wait = f"make {second} wait for {first} first, with wait_stream or an event"
    if race.cause == Cause.REUSE:
        return f"call record_stream with {first} on the tensor before it is freed, or {wait}"
    return wait
