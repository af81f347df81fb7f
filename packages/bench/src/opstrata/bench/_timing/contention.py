"""Notice when this process does not have its cores.

Linux counts how long each thread was ready to run and had to wait. That tells a busy machine from a
kernel that sleeps, and shows a neighbour on any core that torch's threads need.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

# Even on an idle core, a thread takes a while to wake.
_WAKING_SECONDS = 50e-6
_TOLERATED_SHARE = 0.1


def watched(sample: Callable[[], float]) -> tuple[float, bool]:
    """What `sample` gives, and whether the threads had their cores meanwhile."""
    before = _waits()
    start = time.perf_counter()
    value = sample()
    seconds = time.perf_counter() - start
    waits = [wait - before.get(thread, 0.0) for thread, wait in _waits().items()]
    return value, max(waits, default=0.0) <= _TOLERATED_SHARE * seconds


def _waits() -> dict[str, float]:
    """For each thread, the seconds that it has waited for a core, beyond those of waking."""
    waits = {}
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            _, waited_ns, turns = map(int, file.read_bytes().split())
            waits[file.parent.name] = waited_ns / 1e9 - turns * _WAKING_SECONDS
    return waits
