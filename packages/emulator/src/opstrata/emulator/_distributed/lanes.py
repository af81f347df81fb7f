"""Put calls on streams as ProcessGroupNCCL does, and land their results in time.

A call starts when it is submitted, and goes on beside the program. Its results are written when
something waits for it, or sooner, so all work that is ordered after it sees them. For that the
thread does wait, though to the streams' clocks only a stream has.
"""

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from opstrata.emulator._distributed.binding import call_native
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.unseen import unobserved, untraced
from opstrata.emulator._torch.binding import BODY_KEY, own_library
from opstrata.emulator._torch.graphs import is_capturing
from opstrata.emulator._torch.work import collective_stream, show_to_other_ranks, submit


class Transfer(Protocol):
    """A call that has started."""

    targets: list[Region]  # What it will write.
    is_buffered: bool  # The sender need not wait for the receiver.

    def is_ready(self) -> bool:
        """Whether `finish` needs nothing more of another rank's program."""

    def finish(self) -> list[tuple[Region, torch.Tensor]]:
        """Wait for it, and give what is to be written."""


class Job(NamedTuple):
    """One piece of work. `start` is called at each run, and keeps no GPU memory in use."""

    name: str
    start: Callable[[], Transfer]
    reads: Sequence[torch.Tensor]
    writes: Sequence[torch.Tensor]


@dataclass
class _Pending:
    ticket: int
    transfer: Transfer
    serials: dict[Region, int | None]
    kept: Sequence[torch.Tensor] = ()


_numbers = itertools.count(1)  # Of lanes and of tickets.
_lanes: "weakref.WeakValueDictionary[int, Lane]" = weakref.WeakValueDictionary()


class Lane:
    """A stream of a group's own, and the transfers on it that have not landed."""

    def __init__(self, device: torch.device) -> None:
        _listen()
        self.device = device
        self._stream: Any = collective_stream(device.index)
        self._number, self._ticket = next(_numbers), 0
        self._pending: deque[_Pending] = deque()
        self._buffered: deque[Transfer] = deque()
        self._is_ahead = False  # Its stream has had work since `run_here` last waited for it.
        self._lock = threading.RLock()
        _lanes[self._number] = self

    def run_here(self, jobs: Sequence[Job]) -> None:
        """On the current stream, and after what the lane has, as NCCL keeps a group's order."""
        if self._is_ahead and self._is_capturing() == is_capturing():
            self._is_ahead = False
            self.work([]).wait()
        for job in jobs:
            submit(job.name, functools.partial(_run, job.start), job.reads, job.writes)

    def _is_capturing(self) -> bool:
        with torch.cuda.stream(self._stream):
            return is_capturing()

    def enqueue(self, jobs: Sequence[Job]) -> None:
        """On the lane's stream, after what the current one has."""
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._is_ahead = True
        with self._lock, torch.cuda.stream(self._stream):
            for job in jobs:
                self._ticket = next(_numbers)
                inputs = [Region.of(each) for each in job.reads]
                start = functools.partial(self._start, self._ticket, job.start, inputs)
                submit(job.name, start, job.reads, job.writes)
                for each in (*job.reads, *job.writes):
                    each.record_stream(self._stream)
                if self._pending and self._pending[-1].ticket == self._ticket:
                    self._pending[-1].kept = job.writes

    def boxed_work(self, outputs: Sequence[torch.Tensor], is_barrier: bool = False) -> Any:
        """A `Work` for all that has been enqueued, as an op returns one."""
        with torch.cuda.stream(self._stream):
            facts = self.device, self._number, self._ticket, outputs, is_barrier
            return call_native("stream_work", *facts)

    def work(self, outputs: Sequence[torch.Tensor]) -> Any:
        return torch.distributed.Work.unbox(self.boxed_work(outputs))

    def _start(self, ticket: int, start: Callable[[], Transfer], inputs: list[Region]) -> None:
        with self._lock, unobserved():
            self._land_what_is_ready()
            while any(each.overlaps(other) for other in self._targets() for each in inputs):
                self._land_first()
            transfer = _started(start)
            if transfer.is_buffered:
                self._buffered.append(transfer)
            else:
                serials = {each: each.serial() for each in transfer.targets}
                self._pending.append(_Pending(ticket, transfer, serials))

    def _targets(self) -> list[Region]:
        return [region for each in self._pending for region in each.transfer.targets]

    def land(self, ticket: float = float("inf"), blocks: bool = True) -> bool:
        """Up to that ticket. Says whether all of it has landed."""
        with self._lock, unobserved():
            self._land_what_is_ready()
            while any(each.ticket <= ticket for each in self._pending):
                if not blocks:
                    return False
                self._land_first()
            return True

    def drain(self) -> None:
        """Land everything, and wait until each send has been received."""
        with self._lock, unobserved():
            self.land()
            while self._buffered:
                self._buffered.popleft().finish()

    def _land_what_is_ready(self) -> None:
        while self._buffered and self._buffered[0].is_ready():
            self._buffered.popleft().finish()
        while self._pending and self._pending[0].transfer.is_ready():
            self._land_first()

    def _land_first(self) -> None:
        first = self._pending.popleft()
        for region, values in first.transfer.finish():
            if region.serial() == first.serials[region]:  # Its storage may have been resized.
                region.write(values)


def _started(start: Callable[[], Transfer]) -> Transfer:
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        show_to_other_ranks()
    return start()


def _run(start: Callable[[], Transfer]) -> None:
    with unobserved():
        for region, values in _started(start).finish():
            region.write(values)


def all_lanes() -> list[Lane]:
    return list(_lanes.values())


def _land(number: int, ticket: int, blocks: bool) -> bool:
    """What a `Work` asks before it lets a stream go on."""
    lane = _lanes.get(number)
    if lane is None:
        return True
    with torch.cuda.device(lane.device):
        if blocks and is_capturing():
            submit("wait", functools.partial(lane.land, ticket))
            return True
    return lane.land(ticket, blocks)


@functools.cache
def _listen() -> None:
    own_library().define("land(int lane, int ticket, bool blocks) -> bool")
    own_library().impl("land", untraced(_land), BODY_KEY)
