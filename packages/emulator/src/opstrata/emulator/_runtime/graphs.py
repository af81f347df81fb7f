"""Record GPU work without running it, as a CUDA graph does.

A graph holds addresses and numbers, not tensors. So a replay sees what is at those addresses now,
keeps the Python scalars that it was captured with, and does not keep its inputs alive. Work that
was captured on several streams is replayed in the order of its capture, each stream as a branch.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._runtime.memory import Block


class Device(Protocol):
    """What a graph needs in order to know that its memory is still there, and to be checked."""

    def block_at(self, address: int) -> Block | None: ...

    def watch(self, block: Block) -> None:
        """Count this block in `watched_blocks_freed`, once it is freed."""

    def watched_blocks_freed(self) -> int: ...

    def origin_here(self, graph: int) -> object:
        """The user's line, and the allocator's state, for `replaying`."""

    def replaying(self) -> AbstractContextManager[Callable[[object, int], None]]:
        """On the current stream. What it gives is told each step's origin and branch."""


class _Step(NamedTuple):
    """`branch` is 0 for the capture's own stream, or one more than another's handle."""

    run: Callable[[], object]
    origin: object
    branch: int


class _Use(NamedTuple):
    """A block, and the first step that touches it."""

    block: Block
    step: str
    tensor: str | None


def cuda_error(message: str) -> RuntimeError:
    """As torch raises an error of the CUDA runtime."""
    error: RuntimeError = torch.AcceleratorError(f"CUDA error: {message}")
    return error


class Capture:
    """The steps of one graph, from `capture_begin` on `stream`. A stream is its raw handle."""

    def __init__(self, device: Device, number: int, stream: int) -> None:
        self.is_invalidated = False
        self._device, self._number, self._stream = device, number, stream
        self._steps: list[_Step] = []
        self._uses: dict[int, _Use] = {}  # By the block's serial.
        self._freed_when_checked = -1
        # For each stream and each record of an event, how much of each stream's work is before it.
        self._seen_by_stream: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._seen_by_record: dict[int, Counter[int]] = {}
        self._events: dict[int, torch.Event] = {}  # Of the replay that is running, by record.
        self._latest_replay: torch.Event | None = None

    def invalidated(
        self, reason: str = "operation not permitted when stream is capturing"
    ) -> RuntimeError:
        """Spoil the capture, and give the error of the call that did so."""
        self.is_invalidated = True
        return cuda_error(reason)

    def add(
        self,
        stream: int,
        name: str,
        run: Callable[[], object],
        used: Iterable[tuple[str | None, Block]] = (),
    ) -> None:
        """`used` is the memory that `run` touches, with the name to give it once it is freed."""
        self._append(stream, run)
        self._seen_by_stream[stream][stream] += 1
        for tensor, block in used:
            if block.serial not in self._uses:
                self._device.watch(block)
                self._uses[block.serial] = _Use(block, name, tensor)

    def add_record(self, stream: int, record: int) -> None:
        """An event is recorded. `record` is a number for this one time."""
        self._seen_by_record[record] = self._seen_by_stream[stream].copy()
        self._append(stream, functools.partial(_record_event, self._events, record))

    def add_wait(self, stream: int, record: int) -> None:
        if stream == 0:
            raise self.invalidated(
                "operation would make the legacy stream depend on a capturing blocking stream"
            )
        self._seen_by_stream[stream] |= self._seen_by_record[record]
        self._append(stream, functools.partial(_wait_for_event, self._events, record))

    def unjoined_streams(self) -> list[int]:
        """Those with work that the capture's own stream has not waited for."""
        joined = self._seen_by_stream[self._stream]
        return [each for each, seen in self._seen_by_stream.items() if seen[each] > joined[each]]

    def _append(self, stream: int, run: Callable[[], object]) -> None:
        if self.is_invalidated:
            raise cuda_error("operation failed due to a previous error during capture")
        branch = 0 if stream == self._stream else stream + 1
        self._steps.append(_Step(run, self._device.origin_here(self._number), branch))

    def replay(self, on_stale: Callable[[Hazard], None]) -> None:
        """If memory that a step needs has been freed, `on_stale` is told and the replay ends."""
        if self._latest_replay is not None:  # CUDA runs one graph's replays in turn.
            self._latest_replay.wait()
        with self._device.replaying() as begin_step:
            for step in self._steps:
                # At each step, since Python may collect a tensor at any time.
                if stale := self._newly_stale():
                    on_stale(stale)
                    return
                begin_step(step.origin, step.branch)
                step.run()
        self._latest_replay = torch.Event("cuda")
        self._latest_replay.record()

    def _newly_stale(self) -> Hazard | None:
        freed = self._device.watched_blocks_freed()
        if freed == self._freed_when_checked:
            return None
        for use in self._uses.values():
            now = self._device.block_at(use.block.allocation.address)
            if now is None or now.serial != use.block.serial:
                message = (
                    f"the graph was captured with the address of {use.tensor}, which has been "
                    "freed since; keep the tensor, and copy new values into it"
                )
                return Hazard(Kind.STALE_POINTER, message, use.step, tensor=use.tensor)
        self._freed_when_checked = freed
        return None


# These are not methods, so that a graph does not refer to itself and is freed at once.


def _record_event(events: dict[int, torch.Event], record: int) -> None:
    events[record] = torch.Event("cuda")
    events[record].record()


def _wait_for_event(events: dict[int, torch.Event], record: int) -> None:
    events[record].wait()
