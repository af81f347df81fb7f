"""What this rank knows of the others: which calls they have made, and whether more can come.

Calls are counted on each channel, such as a group's collectives, and the n-th of one rank belongs
with the n-th of another. A wait fails only on evidence, and never because another rank is slow.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opstrata.emulator._base.findings import Kind
from opstrata.emulator._distributed.deadlock import Notice, Wait, deadlocked_with
from opstrata.emulator._distributed.status import Status, Watch, own_status
from opstrata.emulator._distributed.transport.carrier import Carrier
from opstrata.emulator._distributed.transport.wire import Wire

_TICK = 0.02  # In seconds.
# A wait is told to the others after this many. A thread that has made no call yet is unknown, and
# has that long to make the one that they wait for.
_QUIET_TICKS = 50


class Trouble(Exception):
    """A call cannot end as it should."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class World:
    """The ranks of the default group, by their global numbers.

    Attributes:
        destroyed: How many groups of each name this rank has destroyed.
        abandoned: Transfers that were given up, which gloo may still write to.
    """

    def __init__(self, rank: int, size: int, wire: Wire, carrier: Carrier, timeout: float) -> None:
        self.rank, self.carrier = rank, carrier
        self._timeout = timeout
        self.destroyed: Counter[str] = Counter()
        self.abandoned: list[object] = []
        self._others = [peer for peer in range(size) if peer != rank]
        self._wire = wire
        self._changed = threading.Condition()  # It guards all that follows.
        self._made: Counter[str] = Counter()
        self._heard: Counter[tuple[str, int]] = Counter()
        self._letters: dict[tuple[str, int, int], Any] = {}  # By channel, number and rank.
        self._last_call: dict[int, str] = {}
        self._ended: set[int] = set()
        self._left: dict[tuple[str, int], str] = {}  # The line, by group and rank.
        self._watches: dict[int, Watch] = {}  # Of the ranks that a long wait is for.
        self._callers = {threading.current_thread()}
        self._waits: dict[threading.Thread, Wait] = {}
        self._notices: dict[int, Notice] = {}
        self._verdicts: dict[tuple[str, int], str] = {}  # By the channel and number of a wait.

    def announce(self, channel: str, text: str, letters: Mapping[int, Any]) -> int:
        """Make a call, and give its number. Each rank is sent its letter, which may be None."""
        with self._changed:
            self._callers = {each for each in self._callers if each.is_alive()}
            self._callers.add(threading.current_thread())
            self._notices.pop(self.rank, None)
            number = self._made[channel]
            self._made[channel] += 1
        for peer, letter in letters.items():
            self._send(peer, ["call", channel, number, text, letter])
        return number

    def take_letter(self, wait: Wait, peer: int) -> Any:
        """What that rank sent with its call. It is given only once."""
        with self._changed:
            return self._letters.pop((wait.channel, wait.number, peer))

    def is_settled(self, group: str, wait: Wait) -> bool:
        """Whether `wait_for` would end at once."""
        with self._changed:
            missing = self._missing(wait)
            return not missing or any(self._absence(group, peer) for peer in missing)

    def wait_for(self, group: str, wait: Wait, is_over: Callable[[], bool] = bool) -> None:
        """Until its peers have made the call, or `is_over`.

        Raises:
            Trouble: If one of them never will.
        """
        thread, ticks, asked_at = threading.current_thread(), 0, 0
        try:
            while True:
                with self._changed:
                    if self._has_ended(group, wait) or is_over():
                        return
                    self._waits[thread] = wait
                    messages = self._look_for_deadlock() if ticks >= _QUIET_TICKS else []
                    if not messages:
                        ticks += not self._changed.wait(_TICK)
                    awaited = self._missing(wait)
                self._tell_all(messages)
                if ticks - asked_at > _QUIET_TICKS:
                    asked_at = ticks
                    for peer in awaited:
                        self._send(peer, ["status?"])
        finally:
            with self._changed:
                self._watches.clear()
                self._waits.pop(thread, None)
                has_spoken = self._notices.pop(self.rank, None) is not None
            if has_spoken:
                self._tell_all([["resumed"]])

    def _has_ended(self, group: str, wait: Wait) -> bool:
        if verdict := self._verdicts.pop((wait.channel, wait.number), None):
            raise Trouble(Kind.COLLECTIVE_MISMATCH, verdict)
        missing = self._missing(wait)
        for peer in missing:
            if absence := self._absence(group, peer) or self._lapse(peer):
                raise self.without(peer, wait, absence)
        return not missing

    def _missing(self, wait: Wait) -> list[int]:
        return [peer for peer in wait.peers if self._heard[wait.channel, peer] <= wait.number]

    def _absence(self, group: str, peer: int) -> str | None:
        if (group, peer) in self._left:
            return f"destroyed the group at {self._left[group, peer]}"
        return "has exited or was killed" if peer in self._ended else None

    def _lapse(self, peer: int) -> str | None:
        """Why a rank that is still there is not waited for any longer."""
        watch = self._watches.get(peer)
        if watch is not None and watch.status.fault:
            return f"has had a fault: {watch.status.fault}"
        if watch is not None and watch.idle_seconds > self._timeout:
            return f"has been idle at {watch.status.place} for the timeout of {self._timeout:g} s"
        return None

    def without(self, peer: int, wait: Wait, absence: str) -> Trouble:
        last = self._last_call.get(peer)
        before = f"Its last call was {last}" if last else "It had made no call with this rank"
        message = f"rank {self.rank} waits in {wait.text}, but rank {peer} {absence}. {before}"
        return Trouble(Kind.MISSING_RANK, message)

    def _look_for_deadlock(self) -> list[list[Any]]:
        """Gives what the others must be told."""
        if any(each.is_alive() and each not in self._waits for each in self._callers):
            return []
        if self.rank not in self._notices:
            notice = self._notices[self.rank] = Notice([*self._waits.values()], dict(self._made))
            return [["waiting", *notice]]
        ranks = sorted(deadlocked_with(self.rank, self._notices))
        waits = [(rank, wait) for rank in ranks for wait in self._notices[rank].waits]
        if all(wait.is_on_host for _, wait in waits):  # Those are left to gloo's timeout.
            return []
        places = "; ".join(f"rank {rank} waits in {wait.text}" for rank, wait in waits)
        verdict = (
            f"ranks wait for each other: {places}. Every rank must make the same calls in the same "
            "order, even across groups"
        )
        stuck = [(rank, wait.channel, wait.number) for rank, wait in waits]
        self._hear_verdict(verdict, stuck)
        return [["deadlock", verdict, stuck]]

    def leave(self, group: str, ranks: Iterable[int], place: str) -> None:
        for peer in ranks:
            self._send(peer, ["left", group, place])

    def close(self) -> None:
        self._wire.close()

    def _tell_all(self, messages: list[list[Any]]) -> None:
        for message in messages:
            for peer in self._others:
                self._wire.send(peer, message)

    def _send(self, peer: int, message: list[Any]) -> None:
        if peer == self.rank:
            self.hear(peer, message)
        else:
            self._wire.send(peer, message)

    def hear(self, peer: int, message: list[Any] | None) -> None:
        """The wire's listener."""
        if message == ["status?"]:
            self._send(peer, ["status", *own_status()])
            return
        with self._changed:
            match message:
                case ["call", channel, number, text, letter]:
                    self._heard[channel, peer] = number + 1
                    self._last_call[peer] = text
                    self._watches.pop(peer, None)
                    if letter is not None:
                        self._letters[channel, number, peer] = letter
                case ["waiting", waits, calls]:
                    self._notices[peer] = Notice([Wait(*each) for each in waits], calls)
                case ["status", *fields] if self._waits:
                    status = Status(*fields)
                    watch = self._watches.setdefault(peer, Watch(status))
                    watch.update(status, waits_for_others=peer in self._notices)
                case ["resumed"]:
                    self._notices.pop(peer, None)
                case ["deadlock", verdict, stuck]:
                    self._hear_verdict(verdict, stuck)
                case ["left", group, place]:
                    self._left[group, peer] = place
                case None:
                    self._ended.add(peer)
                    self._notices.pop(peer, None)
            self._changed.notify_all()

    def _hear_verdict(self, verdict: str, stuck: Iterable[tuple[int, str, int]]) -> None:
        """Each of those waits is given up, so what its rank said of it no longer holds."""
        own = {(wait.channel, wait.number) for wait in self._waits.values()}
        for rank, channel, number in stuck:
            if rank == self.rank and (channel, number) in own:
                self._verdicts[channel, number] = verdict
            elif rank in self._notices and rank != self.rank:
                if any(wait[:2] == (channel, number) for wait in self._notices[rank].waits):
                    del self._notices[rank]
