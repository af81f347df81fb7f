"""Move the bytes of host tensors from rank to rank, with a gloo group that nothing else uses."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Finish = Callable[[], object]


class Carrier:
    """A send and a receive meet if they have the same label and size.

    Each gives a function that waits for it, which is to be called once both have started.

    Raises:
        RuntimeError: From a method or that function, if the other rank has gone.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._rank = rank
        with _threads_that_wait_their_turn():
            self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._to_self: dict[str, torch.Tensor] = {}

    def send(self, peer: int, label: str, data: torch.Tensor) -> Finish:
        if peer == self._rank:
            self._to_self[label] = data
            return lambda: None
        finish: Finish = self._gloo.send([data], peer, _tag(label, data)).wait
        return finish

    def receive(self, peer: int, label: str, buffer: torch.Tensor) -> Finish:
        if peer == self._rank:
            return lambda: buffer.copy_(self._to_self.pop(label))
        finish: Finish = self._gloo.recv([buffer], peer, _tag(label, buffer)).wait
        return finish


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Those that start within the block do not take the core from another thread as they wake.

    gloo's spins on a lock, so on a busy machine it would stop the holder for a whole time slice.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Only Linux has this, and a sandbox may not.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _tag(label: str, data: torch.Tensor) -> int:
    """The size is part of it, since gloo aborts the process when sizes differ."""
    return zlib.crc32(f"{label} {data.nbytes}".encode()) >> 1
