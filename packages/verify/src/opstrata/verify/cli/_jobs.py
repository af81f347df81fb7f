"""From the words of `opstrata verify` and `opstrata compile` to the kernels that they mean."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opstrata.core import Kernel, Op, registered_ops
from opstrata.harness.calls.case import TimedCase, from_workload
from opstrata.harness.calls.memory import too_large
from opstrata.harness.calls.workload import Workload
from opstrata.harness.errors import UsageError, unknown
from opstrata.harness.loading import (
    error_in_users_code,
    find_object,
    load_modules,
    module_of,
    names_an_object,
)
from opstrata.harness.lookup import (
    AnyOp,
    find_device,
    find_dtype,
    find_ops,
    has_generator,
    load_catalogue,
)
from opstrata.verify import Report, Result
from opstrata.verify._api import bound_example, device_of
from opstrata.verify._assumptions import Premise, parse_assumptions
from opstrata.verify._checks.target import threads
from opstrata.verify._inputs.case import parse_case
from opstrata.verify._running.events import Finished
from opstrata.verify._running.folding import results_of
from opstrata.verify._running.isolation import run_isolated
from opstrata.verify._running.job import Job, ReadyCall, kernels_of
from opstrata.verify._running.progress import Progress
from opstrata.verify._subject import Subject, subject_of

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class JobNames:
    """A command's options as they were typed, so that a new process can look them up again."""

    subjects: Sequence[str] = ()
    load: Sequence[str] = ()
    kernels: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    example: str | None = None
    reference: str | None = None
    assume: Sequence[str] = ()
    strict: bool = False
    quick: bool = False
    device: str | None = None
    seed: int = 42
    case: str | None = None
    workload: Path | None = None

    def verify(
        self, timeout: float, show: Callable[[list[Result]], None]
    ) -> tuple[Report, BaseException | None]:
        """The report, and any error that stopped the run after its first case.

        `show` gets each kernel's results as soon as they are known. A kernel whose cases the run
        did not get through keeps its failures, and is otherwise not checked.
        """
        results: list[Result] = []
        error: BaseException | None = None
        with threads(1) as before:  # A child that is forked after OpenMP has started would hang.
            for index, job in enumerate(self.jobs()):
                events: list[Finished] = []
                if error is None:
                    try:
                        own = self._run(index, job, timeout, before, events)
                    except (Exception, KeyboardInterrupt) as caught:
                        if not results and not events:
                            raise
                        error = caught
                if error is not None:
                    own = _stopped(job, events)
                results += own
                show(own)
        return Report(tuple(results)), error

    def _run(
        self, index: int, job: Job, timeout: float, child_threads: int, events: list[Finished]
    ) -> list[Result]:
        if not self.subjects and not has_inputs(job):
            reasons = {"the op has no input generator": 1}
            return [Result(job.subject.name, job.kernel_name, "", declined=reasons)]
        with Progress(job, is_shown=True) as progress:
            rebuild = functools.partial(self._job, index)
            return run_isolated(job, rebuild, timeout, child_threads, progress, events=events)

    def _job(self, index: int) -> Job:
        return self.jobs()[index]

    def jobs(self) -> list[Job]:
        """Raises UsageError for a name that is unknown, or options that do not fit together."""
        torch.manual_seed(self.seed)  # So that a random example is the same in each process.
        load_catalogue()
        modules = [module_of(name) for name in self.subjects if names_an_object(name)]
        modules += load_modules(self.load)
        example, calls = self._example(modules), self._workload_calls()
        subjects = self._subjects(modules, example, list(calls))
        for option, value in (("--case", self.case), ("--example", self.example)):
            if value is not None and len(subjects) > 1:
                raise UsageError(f"{option} belongs to one op or function; name that op")
        arguments = None if example is None else bound_example(subjects[0], example)
        assume = [word if _is_premise(word) else find_object(word, modules) for word in self.assume]
        return [
            Job(
                subject,
                kernel,
                find_device(self.device or device_of(arguments)),
                dtypes=list(dict.fromkeys(map(find_dtype, self.dtypes))),
                seed=self.seed,
                case=None if self.case is None else parse_case(self.case),
                example=arguments,
                calls=calls.get(subject.op, ()) if subject.op else (),
                assumptions=parse_assumptions(assume),
                is_strict=self.strict,
                is_quick=self.quick,
                flags=self._flags(),
            )
            for subject, kernel in _kernels(subjects, self.kernels)
        ]

    def _example(self, modules: Sequence[ModuleType]) -> Any:
        if self.example is None:
            return None
        if self.workload is not None:
            raise UsageError("--example and --workload both give the inputs; keep one")
        example = find_object(self.example, modules)
        try:
            return example() if callable(example) else example
        except (Exception, SystemExit) as error:
            raise UsageError(f"--example {self.example}: {error_in_users_code(error)}") from error

    def _workload_calls(self) -> dict[AnyOp, list[ReadyCall]]:
        calls: dict[AnyOp, list[ReadyCall]] = {}
        if self.workload is not None:
            ops = find_ops(self.subjects) if self.subjects else None
            for call in from_workload(Workload.load(self.workload), ops):
                calls.setdefault(call.op, []).append((call.dtype, functools.partial(_made, call)))
        return calls

    def _subjects(
        self, modules: Sequence[ModuleType], example: Any, workload_ops: list[AnyOp]
    ) -> list[Subject]:
        reference = None if self.reference is None else find_object(self.reference, modules)
        given: list[Any] = list(workload_ops)
        if not workload_ops:
            for name in dict.fromkeys(self.subjects):
                if not names_an_object(name):
                    given.append(name)
                elif example is None:
                    given.append(_op_at(name))
                else:
                    given.append(find_object(name))
        subjects = [subject_of(each, example, reference) for each in given or self._default_ops()]
        # An op may be named in two ways, and two files may each have a function of one name.
        return list({id(each.function or each.overload): each for each in subjects}.values())

    def _default_ops(self) -> list[AnyOp]:
        """After --load, those that are not wholly opstrata's. Otherwise all."""
        theirs = [op for op in registered_ops() if any(map(_is_foreign, op.kernels.values()))]
        if not registered_ops():
            raise UsageError("name a function, as in kernels.py:launcher, or --load a file of ops")
        return theirs if theirs and self.load else registered_ops()

    def _flags(self) -> list[str]:
        """What a command needs, beside an op's name, to make the same inputs again."""
        flags = [name for name in self.subjects if names_an_object(name)]
        for option, values in (
            ("--load", self.load),
            ("--workload", [self.workload]),
            ("--example", [self.example]),
            ("--reference", [self.reference]),
            ("--assume", self.assume),
        ):
            for value in filter(None, values):
                flags += [option, str(value)]
        return flags


def has_inputs(job: Job) -> bool:
    op = job.subject.op
    return bool(job.calls) or job.example is not None or (op is not None and has_generator(op))


def _stopped(job: Job, events: list[Finished]) -> list[Result]:
    """The results of a job of which only these cases have ended."""
    reason = "the run was stopped"
    if not events:
        return [Result(job.subject.name, job.kernel_name, "", unchecked=(reason,))]
    *finished, last = results_of(job, events)
    return [*finished, replace(last, unchecked=(reason, *last.unchecked))]


def _op_at(name: str) -> AnyOp:
    found = find_object(name)
    if not isinstance(found, Op):
        raise UsageError(f"{name} is no @op, so name its arguments with --example NAME")
    return found


def _is_premise(word: str) -> bool:
    """Anything that does not name a function is one, so that a misspelling is told as such."""
    head = word.partition(":")[0]
    return head in [premise.value for premise in Premise] or not names_an_object(word)


def _made(call: TimedCase) -> dict[str, Any]:
    if too_large(call, _CPU):
        raise MemoryError
    return call.make(_CPU)


def _kernels(
    subjects: Sequence[Subject], names: Sequence[str]
) -> list[tuple[Subject, Kernel | None]]:
    """A name need only be a kernel of one of the ops."""
    known = [name for subject in subjects if subject.op for name in subject.op.kernels]
    for name in names:
        if name not in known:
            raise unknown("kernel", name, known)
    chosen = []
    for subject in subjects:
        own = [name for name in names if subject.op and name in subject.op.kernels]
        if own or not names:
            chosen += [(subject, kernel) for kernel in kernels_of(subject, own)]
    return chosen


def _is_foreign(kernel: Kernel) -> bool:
    return not str(getattr(kernel.function, "__module__", "")).startswith("opstrata.")
