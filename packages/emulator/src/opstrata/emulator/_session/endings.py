"""Act before the process ends in a way that runs no `finally` and no exit handler."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from opstrata.emulator._base.patching import patched
from opstrata.emulator._session.family import remove_folders


@contextmanager
def before_termination(last_act: Callable[[], object]) -> Iterator[None]:
    """Within the block, a SIGTERM or SIGHUP that nothing else handles calls this, then kills."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    owner = os.getpid()
    unhandled = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    ]

    def terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == owner:  # A forked child's own handler may pass the signal on to this.
                last_act()
                remove_folders()
        finally:
            signal.raise_signal(number)

    def restore() -> None:
        for number in unhandled:
            if signal.getsignal(number) is terminate:
                signal.signal(number, signal.SIG_DFL)

    for number in unhandled:
        signal.signal(number, terminate)
    os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()


@contextmanager
def before_immediate_exit(last_act: Callable[[int], int]) -> Iterator[None]:
    """Within the block, `os._exit` calls this with its status, and exits with the one it gives."""
    owner, real_exit = os.getpid(), os._exit

    def _exit(status: int) -> NoReturn:
        try:
            if os.getpid() == owner:
                status = last_act(status)
                remove_folders()
        finally:
            real_exit(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # So that it can be sent to a worker.
    with patched([(os, "_exit", _exit)]):
        yield
