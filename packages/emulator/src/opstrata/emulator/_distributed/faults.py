"""Raise what went wrong among the ranks as a `KernelFault`, at the user's line."""

from typing import NamedTuple

from opstrata.emulator._base.findings import Hazard
from opstrata.emulator._distributed.world import Trouble
from opstrata.emulator._runtime.news import gap_here
from opstrata.emulator._runtime.session import current_session


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def users_line() -> Place:
    gap = gap_here("")
    return Place(gap.file, gap.line)


def raise_unless_allowed(trouble: Trouble, name: str, place: Place) -> None:
    """`name` is the call's, which `allow` takes in place of a kernel's."""
    session = current_session()
    assert session is not None
    fault = Hazard(trouble.kind, str(trouble), name, place.file, place.line)
    if not session.lets_pass(fault):
        raise session.fault(fault) from None
