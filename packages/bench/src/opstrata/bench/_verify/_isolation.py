"""Run a job in a child process, so that a crash or a hang fails one case and no more."""

import multiprocessing
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from opstrata.bench import _emulator
from opstrata.bench._errors import UsageError
from opstrata.bench._verify import _torch
from opstrata.bench._verify._job import Job
from opstrata.bench._verify._report import Result
from opstrata.bench._verify._runner import MAX_HANGS, Finished, Started, results_of, run_job
from opstrata.bench._verify._subject import Fault

# A case that may compile gets this many times the limit, as does the planning between cases.
_PATIENCE = 10
# Each restart takes a second or so, and each hang takes the limit.
_MAX = {"crash": 24, "hang": MAX_HANGS}


def run_isolated(
    job: Job, rebuild: Callable[[], Job], timeout: float, threads: int
) -> list[Result]:
    """`rebuild` makes the job again in a new process, which gets `threads` threads.

    On a CPU the child is forked, so this process must not have started torch's thread pool.
    """
    forks = job.device.type == "cpu" and sys.platform == "linux"
    if forks:
        _torch.import_compiler()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    watch = _Watch(timeout)
    while not watch.is_over:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(
            target=_work, args=(rebuild, watch.events, writer, timeout, threads)
        )
        child.start()
        writer.close()
        try:
            watch.follow(reader, child)
        finally:
            child.kill()
            child.join()
            reader.close()
    return results_of(job, watch.events)


class _Watch:
    def __init__(self, timeout: float) -> None:
        self.events: list[Finished] = []
        self.is_over = False
        self._timeout = self._limit = timeout
        self._slowest = 0.0

    def follow(self, reader: Connection, child: Any) -> None:
        """Until the child finishes, dies or must be replaced."""
        running: Started | None = None
        while True:
            quick = running is not None and not running.slow
            limit, start = self._limit if quick else _PATIENCE * self._timeout, time.monotonic()
            if not reader.poll(limit):
                # The later hangs of a kernel need not each take as long to be sure of.
                self._limit = min(self._limit, max(3.0, _PATIENCE * self._slowest))
                return self._lose(running, Fault("hang", f"it was stopped after {limit:.3g} s"))
            try:
                event = reader.recv()
            except EOFError:
                child.join(5)
                return self._lose(running, Fault("crash", f"the process {_ending(child.exitcode)}"))
            if event is None:
                continue
            if isinstance(event, Exception):
                raise event
            if isinstance(event, bool):
                self.is_over = event
                return None
            if isinstance(event, Finished):
                self.events.append(event)
                self._slowest = max(self._slowest, (time.monotonic() - start) * quick)
            running = event if isinstance(event, Started) else None

    def _lose(self, running: Started | None, fault: Fault) -> None:
        if running is None:
            number = self.events[-1].variant if self.events else 0
            fault = Fault(fault.kind, f"in the generator or the reference, {fault.message}")
            self.events.append(Finished(number, "plain", fault))
            self.is_over = True
            return
        number = running.variant
        self.events.append(Finished(number, running.case, fault, rank=running.rank))
        count = sum(e.fault is not None and e.fault.kind == fault.kind for e in self.events)
        if count >= _MAX[fault.kind]:
            note = f"its remaining cases were not run, after the {count}th {fault.kind}"
            self.events.append(Finished(number, "", counts=False, notes=frozenset({note})))
            self.is_over = True


def _work(
    rebuild: Callable[[], Job],
    earlier: list[Finished],
    pipe: Connection,
    timeout: float,
    threads: int,
) -> None:
    """Ends by sending True if the job is over, or False to ask for a fresh process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops the child.
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            if sys.platform != "win32":  # So that a hang does not outlive a parent that was killed.
                signal.alarm(int(_PATIENCE * timeout) + 30)
            pipe.send(message)

    if _emulator.HAS_TRITON:
        threading.Thread(target=_beat, args=(send,), daemon=True).start()
    try:
        torch.set_num_threads(threads)
        job = rebuild()
        for event in run_job(job, earlier):
            send(event)
            raised = isinstance(event, Finished) and event.fault and "CUDA" in event.fault.message
            if raised and job.device.type != "cpu":  # A GPU's errors are sticky.
                return send(False)
        sys.stdout.flush()
        send(True)
    except UsageError as error:
        send(error)
    except Exception:
        send(RuntimeError(f"the verifier itself failed:\n{traceback.format_exc()}"))


def _beat(send: Callable[[None], None]) -> None:
    """The emulator has limits of its own, so its progress is not a hang. Nor is its first build."""
    while True:
        before = _emulator.work_done()
        time.sleep(0.25)
        if _emulator.work_done() != before or _emulator.is_building():
            send(None)


def _ending(status: int | None) -> str:
    if status is not None and status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
