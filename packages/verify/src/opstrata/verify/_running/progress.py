"""Show how far a run is, on standard error."""

import shutil
import sys
import time

from opstrata.harness.text import dtype_name, plain
from opstrata.verify._report.records import title_of
from opstrata.verify._running.events import Event, Started
from opstrata.verify._running.job import Job

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A job's progress: one changing line on a terminal, and in a log a line every so often."""

    def __init__(self, job: Job, is_shown: bool) -> None:
        self._title = title_of(job.subject.name, job.kernel_name)
        self._dtypes = [dtype_name(variant.dtype) for variant in job.variants()]
        self._is_shown, self._is_terminal = is_shown, is_shown and sys.stderr.isatty()
        self._latest_variant, self._latest_time = -1, 0.0

    def show(self, event: Event) -> None:
        if not self._is_shown or not isinstance(event, Started):
            return
        count = f"case {event.done + 1} of {event.planned}" if event.planned else "first case"
        part = f" ({event.variant + 1} of {len(self._dtypes)})" if len(self._dtypes) > 1 else ""
        line = plain(f"{self._title} {self._dtypes[event.variant]}{part}: {count}")
        if self._is_terminal:
            line = f"{line}: {plain(event.case)}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            return
        is_due = time.monotonic() - self._latest_time > _SECONDS_BETWEEN_LINES
        if event.planned > 1 and (is_due or event.variant != self._latest_variant):
            print(line, file=sys.stderr, flush=True)
            self._latest_variant, self._latest_time = event.variant, time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
