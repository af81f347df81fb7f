"""Child processes in which a kernel may crash or hang."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Have this process killed when its parent dies, even in the middle of a hang."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def hold_no_semaphore() -> None:
    """Prepare this process to be killed. Its parent would warn of each semaphore left behind.

    torch's tracers make progress bars if tqdm is installed, and those share one.
    """
    with contextlib.suppress(ImportError):
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())


def ending_of(status: int | None) -> str:
    """How a process ended, as in "was killed by SIGSEGV"."""
    if status is not None and status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def queued_seconds(pid: int) -> float:
    """The longest that a thread of the process has been ready to run, with no core, or else 0."""
    waits = [0.0]
    with contextlib.suppress(OSError):  # The process or a thread has ended.
        for file in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            waits.append(int(file.read_text().split()[1]) / 1e9)
    return max(waits)
