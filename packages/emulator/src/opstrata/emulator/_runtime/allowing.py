"""The faults that a user has allowed, each named as KIND:KERNEL."""

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from opstrata.emulator._base.findings import Hazard, Kind

_SKIPS_LANES = "the launch went on without those lanes, in which a load gives zero"
_SKIPS_CALL = "this rank went on without the call, whose outputs are as they were"
_CONSEQUENCES = {
    Kind.COLLECTIVE_MISMATCH: _SKIPS_CALL,
    Kind.MISSING_RANK: _SKIPS_CALL,
    Kind.OUT_OF_BOUNDS: _SKIPS_LANES,
    Kind.MISALIGNED: _SKIPS_LANES,
    Kind.READ_ONLY: _SKIPS_LANES,
    Kind.OFFSET_OVERFLOW: "the launch went on at the wrapped offsets, but for those out of bounds",
    Kind.HANG: "the launch was cut short, so its results are incomplete",
    Kind.GRID_LIMIT: "the launch was cut short before its first program, so it has no results",
    Kind.STALE_POINTER: "the replay was cut short, so its results are incomplete",
}


class Allowances:
    """A set of entries such as "missing_barrier:_topk_*". Both halves are globs.

    Raises:
        ValueError: For an entry of another form, or whose first half matches no kind.
    """

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._entries = [_parsed(entry) for entry in entries]

    def kinds_in(self, kernel: str) -> set[Kind]:
        """The kinds of fault that are allowed in the kernel of this name."""
        allowed: set[Kind] = set()
        for kinds, kernels in self._entries:
            if fnmatchcase(kernel, kernels):
                allowed |= kinds
        return allowed


def _parsed(entry: object) -> tuple[set[Kind], str]:
    pattern, _, kernels = str(entry).partition(":")
    if not isinstance(entry, str) or not pattern or not kernels or entry.split() != [entry]:
        raise ValueError(
            "a fault is allowed as KIND:KERNEL, such as missing_barrier:_topk_topp_kernel or "
            f"race:*, with one in each entry; got {entry!r}"
        )
    kinds = {kind for kind in Kind if fnmatchcase(kind.name.lower(), pattern.lower())}
    if not kinds:
        known = ", ".join(kind.name.lower() for kind in Kind)
        raise ValueError(f"cannot allow {entry!r}: {pattern!r} matches no kind; known: {known}")
    return kinds, kernels


def with_consequence(fault: Hazard) -> Hazard:
    """An allowed fault, with a message that says how far its launch's results can be trusted."""
    consequence = _CONSEQUENCES.get(fault.kind, "the launch went on")
    return replace(fault, message=f"{fault.message}; this fault is allowed, and {consequence}")
