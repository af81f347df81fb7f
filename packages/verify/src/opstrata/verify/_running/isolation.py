"""Run a job in a child process, so that a crash or a hang fails one case and no more."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from opstrata.harness.processes import ending_of, queued_seconds
from opstrata.verify import _emulator, _torch
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._report.records import Result
from opstrata.verify._running.events import Finished, Started, note
from opstrata.verify._running.folding import results_of
from opstrata.verify._running.job import Job
from opstrata.verify._running.progress import Progress
from opstrata.verify._running.series import MAX_HANGS
from opstrata.verify._running.worker import Signal, work

# Planning, a process's first case and a case that may compile get this many times the limit.
_SLOW_STEP_FACTOR = 10
# A compiler can keep the child from saying anything for as long as it runs.
_LONGEST_COMPILE = 3600.0
# Each restart takes a second or so, and each hang takes the limit.
_MOST_RESTARTS = {Kind.CRASH: 24, Kind.HANG: MAX_HANGS}


def run_isolated(
    job: Job,
    rebuild: Callable[[], Job],
    timeout: float,
    threads: int,
    progress: Progress,
    context: Any = None,
    events: list[Finished] | None = None,
) -> list[Result]:
    """The job's results. Each child that dies or hangs fails its case, and another takes over.

    Args:
        job: What to verify.
        rebuild: Makes the job again in a new process.
        timeout: The seconds without progress after which a case has hung.
        threads: How many the child's torch gets.
        progress: Is shown each event.
        context: multiprocessing's, to start the children with. By default a child for a CPU is
            forked, so this process must not have started torch's thread pool.
        events: An empty list to add each case to as it ends, so that they outlast an error.
    """
    if context is None:
        forks = not _emulator.is_real_gpu(job.device) and sys.platform == "linux"
        if forks and job.subject.function is None and not job.is_quick:
            _torch.import_compiler()
        context = multiprocessing.get_context("fork" if forks else "spawn")
    supervisor = _Supervisor(timeout, progress, [] if events is None else events)
    while not supervisor.is_over:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(rebuild, supervisor.events, writer, threads))
        child.start()
        writer.close()
        try:
            supervisor.follow(reader, child)
        finally:
            child.kill()
            child.join()
            reader.close()
    return results_of(job, supervisor.events)


class _Supervisor:
    """Collects the events of one child after another."""

    def __init__(self, timeout: float, progress: Progress, events: list[Finished]) -> None:
        self.events = events
        self.is_over = False
        self._progress = progress
        self._timeout = self._limit = timeout
        self._slowest = 0.0

    def follow(self, reader: Connection, child: Any) -> None:
        """Until the child finishes, dies or must be replaced."""
        running: Started | None = None
        is_compiling, has_finished_one = False, False
        while True:
            is_routine = running is not None and not running.may_compile and has_finished_one
            limit = self._limit if is_routine else _SLOW_STEP_FACTOR * self._timeout
            if is_compiling:
                limit = max(limit, _LONGEST_COMPILE)
            start = time.monotonic()
            if not _speaks(reader, child.pid, limit):
                # The later hangs of a kernel need not each take as long to be sure of.
                self._limit = min(self._limit, max(3.0, _SLOW_STEP_FACTOR * self._slowest))
                waited = time.monotonic() - start
                self._fail(running, Fault(Kind.HANG, f"it was stopped after {waited:.3g} s"))
                return
            try:
                message = reader.recv()
            except EOFError:
                child.join(5)
                self._fail(running, Fault(Kind.CRASH, f"the process {ending_of(child.exitcode)}"))
                return
            if isinstance(message, Exception):
                raise message
            is_compiling = message is Signal.COMPILING
            if message is Signal.DONE:
                self.is_over = True
                return
            if isinstance(message, Started):
                running = message
                self._progress.show(message)
            elif isinstance(message, Finished):
                if is_routine:
                    self._slowest = max(self._slowest, time.monotonic() - start)
                running, has_finished_one = None, True
                self._add(message)
                if message.is_fatal:
                    return

    def _fail(self, running: Started | None, fault: Fault) -> None:
        if running is not None:
            self._add(Finished(running.variant, running.case, fault, complexity=running.complexity))
            return
        variant = self.events[-1].variant if self.events else 0
        fault = Fault(fault.kind, f"while the cases were being planned, {fault.message}")
        self.events.append(Finished(variant, "plain", fault))
        self.is_over = True

    def _add(self, event: Finished) -> None:
        self.events.append(event)
        kind = None if event.fault is None else event.fault.kind
        if kind is None or kind not in _MOST_RESTARTS:
            return
        cases = {(e.variant, e.case) for e in self.events if e.fault and e.fault.kind == kind}
        if len(cases) >= _MOST_RESTARTS[kind]:
            text = f"its remaining cases were not run, after the {len(cases)}th {kind.value}"
            self.events.append(note(event.variant, text))
            self.is_over = True


def _speaks(reader: Connection, pid: int, seconds: float) -> bool:
    """Whether a message comes in time. On a busy machine, the wait for a core does not count."""
    deadline = time.monotonic() + seconds - queued_seconds(pid)
    while (left := deadline + queued_seconds(pid) - time.monotonic()) > 0:
        if reader.poll(max(left, 0.1)):
            return True
    return False
