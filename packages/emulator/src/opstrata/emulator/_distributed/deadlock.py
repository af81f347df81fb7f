"""Prove that some ranks wait for each other, from what each said while it waited.

A rank that waits makes no new call. So if each of some ranks waits for a call that another of them
had not made when it spoke, none can be the first to go on, however old their words are.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Wait(NamedTuple):
    """One thread's wait, until each of `peers` has made its call of this number on this channel."""

    channel: str
    number: int
    peers: list[int]
    text: str  # What the call is, and its line.
    is_on_host: bool


class Notice(NamedTuple):
    """A rank's word that all its threads wait, and how many calls it has made on each channel."""

    waits: list[Wait]
    calls: dict[str, int]


def deadlocked_with(rank: int, notices: Mapping[int, Notice]) -> set[int]:
    """This rank and those that keep it waiting for ever. Empty if it may yet go on."""

    def holding_up(wait: Wait) -> set[int]:
        suspects = stuck.intersection(wait.peers)
        return {
            each for each in suspects if notices[each].calls.get(wait.channel, 0) <= wait.number
        }

    stuck = set(notices)
    while free := {each for each in stuck if not all(map(holding_up, notices[each].waits))}:
        stuck -= free

    found: set[int] = set()
    reached = stuck & {rank}
    while reached:
        found |= reached
        waits = [wait for each in reached for wait in notices[each].waits]
        reached = {peer for wait in waits for peer in holding_up(wait)} - found
    return found
