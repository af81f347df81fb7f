"""Try a kernel in child processes before it is timed, so that one that crashes is only named."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.bench._workloads.plan import TimingPlan
from opstrata.harness.calls.case import TimedCase
from opstrata.harness.lookup import has_generator
from opstrata.harness.processes import end_with_parent, ending_of, hold_no_semaphore
from opstrata.platforms import get_platform
from opstrata.verify import Report
from opstrata.verify.internal import (
    USUAL_DTYPES,
    Job,
    Progress,
    run_isolated,
    subject_of,
    why_not_checked,
)

NOT_CHECKED = "not checked: "  # Starts a verdict that is no failure. Journals hold these as text.
_TIMEOUT = 30.0  # Seconds without progress, as in `opstrata verify`.


@dataclass(frozen=True)
class Candidate:
    """One kernel in one dtype, in a form that another process can look up.

    Attributes:
        make_plan: Loads the user's modules, and gives the plan.
        cases: The positions in it of the cases that have this kernel's op and dtype.
        kernel: Its name.
        device: Where it runs.
    """

    make_plan: Callable[[], TimingPlan]
    cases: tuple[int, ...]
    kernel: str
    device: torch.device

    def objection(self, case: TimedCase) -> str:
        """Why the kernel may not win, or "" if it may. `case` is any of its own.

        A profile sends shapes to its winner that were never timed, so it must pass hard inputs.
        """
        job, surroundings = self._job(case), (dict(os.environ), os.getcwd())  # noqa: PTH109
        rebuild = functools.partial(self._rebuilt_job, *surroundings)
        with Progress(job, is_shown=False) as progress:
            threads = torch.get_num_threads()
            results = run_isolated(job, rebuild, _TIMEOUT, threads, progress, _processes())
        report = Report(tuple(results))
        for failure in report.failures:
            return f"{failure.message} (again: {failure.command})"
        if not report.ok:
            return NOT_CHECKED + why_not_checked(report.results)
        child = _processes().Process(target=self._run_own_cases, args=surroundings)
        child.start()
        try:
            child.join()
        finally:
            child.kill()
        if child.exitcode:
            return f"on a case to be timed, the process {ending_of(child.exitcode)}"
        return ""

    def _job(self, case: TimedCase) -> Job:
        subject, kernel = subject_of(case.op), case.op.kernels[self.kernel]
        if not has_generator(case.op):
            return Job(subject, kernel, self.device, example=case.arguments(self.device))
        return Job(subject, kernel, self.device, [case.dtype] if case.dtype in USUAL_DTYPES else [])

    def _cases_here(self, environment: Mapping[str, str], folder: str) -> list[TimedCase]:
        """In a child, which starts as its server did and not as its parent now is."""
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        if self.device.index is not None:
            torch.accelerator.set_device_index(self.device.index)
        plan = self.make_plan()
        return [plan.cases[position] for position in self.cases]

    def _rebuilt_job(self, environment: Mapping[str, str], folder: str) -> Job:
        return self._job(self._cases_here(environment, folder)[0])

    def _run_own_cases(self, environment: Mapping[str, str], folder: str) -> None:
        """Only a crash counts here. The parent meets any other error too, and reports it."""
        end_with_parent()
        hold_no_semaphore()
        for case in self._cases_here(environment, folder):
            kernel = case.op.kernels[self.kernel]
            try:
                with torch.inference_mode():
                    arguments = case.arguments(self.device)
                    if kernel.rejects(arguments, get_platform(self.device)) is None:
                        call = case.op.signature.bind(**arguments)
                        kernel.function(*call.args, **call.kwargs)
            except (Exception, KeyboardInterrupt):
                continue
            finally:
                if self.device.type != "cpu":  # An error on a GPU is sticky, and so is a crash.
                    torch.accelerator.synchronize(self.device)


@functools.cache
def _processes() -> Any:
    """This process has threads, and perhaps a GPU, so it cannot fork. A fresh server can."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "opstrata.kernels", "torch._dynamo"])
    return context
