"""The events that a run yields. After a crash, a new process goes on from those so far."""

from collections.abc import Hashable
from dataclasses import dataclass

from opstrata.verify._assumptions import Assumption
from opstrata.verify._effort import Effort
from opstrata.verify._findings import Fault
from opstrata.verify._inputs.case import Case

Complexity = tuple[int, int]  # A case's intricacy, and its size. The lower, the simpler.


@dataclass(frozen=True)
class Started:
    """A case begins.

    Attributes:
        variant: The number of its dtype and format.
        case: Its text.
        complexity: As far as that is known yet.
        may_compile: Whether it may spend long in a compiler that cannot be watched.
        done: How many of the variant's planned cases are finished.
        planned: How many there are, or 0 until that is known.
    """

    variant: int
    case: str
    complexity: Complexity
    may_compile: bool
    done: int = 0
    planned: int = 0


@dataclass(frozen=True)
class Finished:
    """A case has ended. A later event for the same case replaces this one.

    Attributes:
        variant: The number of its dtype and format.
        case: Its text.
        fault: Why it failed, if it did.
        skip_reason: Why it was not run, if it was not.
        counts: False for a case that proved invalid, or was tried only to shrink another.
        is_unchecked: Whether it was this machine that could not run it.
        is_too_large: Whether it was skipped because the emulator would take too long.
        is_refused: Whether the kernel raised to decline it.
        refused_at: The source line that raised, if so.
        is_empty: Whether one of its sizes is 0.
        has_compared: Whether any value was compared with the reference's.
        is_fatal: Whether the process can run nothing more, as after an error on a GPU.
        is_explained: Whether `assumptions` has been worked out.
        assumptions: What the kernel takes for granted, if it fails or refuses only for that.
        needs_integers: Whether it fails only with its hard integers, which makes it another bug.
        complexity: How complex the call was.
        arguments: The call, in words.
        ran_on: The device, in words.
        is_emulated: Whether a GPU was stood in for.
        has_launched: Whether the kernel has launched Triton so far. None if it is not meant to.
        effort: What the emulator saw of its launches.
        suspects: Other cases that failed on the way.
        hazards: What works by luck, or is costly.
        notes: What the report should say of how it was checked.
    """

    variant: int
    case: str
    fault: Fault | None = None
    skip_reason: str | None = None
    counts: bool = True
    is_unchecked: bool = False
    is_too_large: bool = False
    is_refused: bool = False
    refused_at: str = ""
    is_empty: bool = False
    has_compared: bool = False
    is_fatal: bool = False
    is_explained: bool = False
    assumptions: tuple[Assumption, ...] = ()
    needs_integers: bool = False
    complexity: Complexity = (0, 0)
    arguments: str = ""
    ran_on: str = ""
    is_emulated: bool = False
    has_launched: bool | None = None
    effort: Effort | None = None
    suspects: tuple[Case, ...] = ()
    hazards: tuple[Fault, ...] = ()
    notes: frozenset[str] = frozenset()

    @property
    def passed(self) -> bool:
        return self.fault is None and self.skip_reason is None

    @property
    def failure_key(self) -> Hashable:
        """The same for failures that are likely to have one cause, and None for any other end."""
        if self.fault is None:
            return None
        premises = frozenset(assumption.premise for assumption in self.assumptions)
        return self.fault.kind, premises, self.needs_integers


def note(variant: int, text: str) -> Finished:
    """An event that only says something of the run."""
    return Finished(variant, f"note: {text}", counts=False, notes=frozenset({text}))


Event = Started | Finished
