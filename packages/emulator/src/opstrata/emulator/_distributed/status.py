"""What a rank that keeps another waiting says of itself, when it is asked."""

import sys
import threading
import time
from typing import NamedTuple

from opstrata.emulator._runtime.news import gap_here
from opstrata.emulator._runtime.session import current_session


class Status(NamedTuple):
    """`fault` is the first that it has had, if any, and `place` is its main thread's line."""

    fault: str | None
    place: str
    cpu_seconds: float


def own_status() -> Status:
    session = current_session()
    faults = [] if session is None else list(session.listed("faults"))
    main = threading.main_thread().ident
    assert main is not None
    line = gap_here("", sys._current_frames().get(main))
    return Status(
        str(faults[0]) if faults else None, f"{line.file}:{line.line}", time.process_time()
    )


class Watch:
    """One rank that is being waited for. Emulation is slow, so only idle time counts against it."""

    _IDLE_SHARE = 0.05  # Of one core.

    def __init__(self, status: Status) -> None:
        self.status = status
        self.idle_seconds = 0.0
        self._heard_at = time.monotonic()

    def update(self, status: Status, waits_for_others: bool) -> None:
        now = time.monotonic()
        elapsed, worked = now - self._heard_at, status.cpu_seconds - self.status.cpu_seconds
        is_idle = worked < self._IDLE_SHARE * elapsed and not waits_for_others
        self.idle_seconds = self.idle_seconds + elapsed if is_idle else 0.0
        self.status, self._heard_at = status, now
