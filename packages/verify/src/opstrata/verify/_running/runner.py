"""Run a job in this process, as a stream of events."""

from collections.abc import Callable, Iterator, Sequence

import torch

from opstrata.harness.errors import UsageError, in_a_line, unknown
from opstrata.harness.nesting import Arguments, parameter_of, tensors_of
from opstrata.harness.tensors import fingerprint
from opstrata.harness.text import listed
from opstrata.verify._checks.target import making_tensors_on, threads
from opstrata.verify._checks.trial import Trial
from opstrata.verify._emulator import BuildError
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.case import ALL, Case
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._planning.baseline import Baseline
from opstrata.verify._planning.planner import contract_cases
from opstrata.verify._running.attempts import Crashed, device_error
from opstrata.verify._running.events import Event, Finished, note
from opstrata.verify._running.job import Job
from opstrata.verify._running.series import Series
from opstrata.verify._running.setup import Setup

_PREPARED_CALLS = 4


def run_job(job: Job, earlier: Sequence[Finished] = ()) -> Iterator[Event]:
    """`earlier` holds the events of a process that died, whose cases do not run again."""
    if (error := device_error(job.device)) is not None:
        reason = f"{job.device} was unusable before it ran ({in_a_line(error)})"
        yield Finished(0, "", skip_reason=reason, is_unchecked=True)
        return
    setup = Setup(job)
    # The verifier's tensors are small, so on a busy machine threads only wait for one another.
    with threads(1) as kernel_threads, torch.inference_mode(False), making_tensors_on("cpu"):
        try:
            with setup.emulation():
                yield from _run_variants(job, setup, list(earlier), kernel_threads)
        except Crashed as crash:
            yield crash.event
        except BuildError as error:
            yield Finished(0, "", skip_reason=str(error), is_unchecked=True)


def _run_variants(
    job: Job, setup: Setup, history: list[Finished], kernel_threads: int
) -> Iterator[Event]:
    seen: set[str] = set()
    for number, variant in enumerate(job.variants()):
        maker, target = setup.maker(variant), setup.target(variant, kernel_threads)
        series = Series(job, number, variant.format, Trial(target, maker), history)
        with target.emulation():
            if job.calls:
                yield from series.run_given(_ready_cases(job, maker))
                continue
            try:
                arguments, events = _events_for(job, series, maker, target.may_serve, len(seen))
            except Invalid as error:
                reason = f"the generator or the reference raises {error}"
                yield Finished(number, "", skip_reason=reason)
                continue
            _require_known_tensors(job, arguments)
            if fingerprint(arguments) not in seen:  # An op on integers is the same in every dtype.
                seen.add(fingerprint(arguments))
                yield from events
                yield from (note(number, text) for text in _limits_of_the_run(job, maker))


def _events_for(
    job: Job, series: Series, maker: CallMaker, may_serve: Callable[[Arguments], bool], turn: int
) -> tuple[Arguments, Iterator[Event]]:
    """A typical call of one variant, and its events, none of which has happened yet."""
    if job.case is not None:
        return _arguments_of(job.case, maker), series.run_given([job.case])
    if maker.subject.function is None and maker.subject.reference is None:
        arguments = maker.make(maker.standard(0))
        cases = contract_cases(maker.standard(0), tensors_of(arguments))
        return arguments, series.run_given(cases, arguments)
    baseline = Baseline(maker, may_serve)
    return baseline.arguments, series.run_planned(baseline, turn)


def _ready_cases(job: Job, maker: CallMaker) -> list[Case]:
    cases = [
        maker.standard(index).but(shape=0, is_worth_preparing=index < _PREPARED_CALLS)
        for index in range(len(maker.shapes))
    ]
    return [case for case in cases if job.case in (None, case)]


def _arguments_of(case: Case, maker: CallMaker) -> Arguments:
    """Raises UsageError if the user's case names what the subject does not have."""
    name = maker.subject.name
    if case.shape >= len(maker.shapes):
        raise UsageError(f"{name} has no standard shape#{case.shape}")
    try:
        arguments = maker.make(case.but(values=(), layouts=()))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{name} has no case {str(case)!r}: {error}") from None
    for path, _ in (*case.layouts, *case.values):
        if path != ALL and path not in tensors_of(arguments):
            raise unknown("tensor argument", path, tensors_of(arguments))
    return arguments


def _require_known_tensors(job: Job, arguments: Arguments) -> None:
    for assumption in job.assumptions.named:
        if assumption.tensor is not None and parameter_of(assumption.tensor) not in arguments:
            raise unknown("tensor argument in assume", assumption.tensor, tensors_of(arguments))


def _limits_of_the_run(job: Job, maker: CallMaker) -> Iterator[str]:
    """What a reader might take to have been checked, and was not."""
    subject = maker.subject
    if subject.function is not None and subject.reference is None and subject.mutated:
        yield f"it writes to {listed(subject.mutated)}, which was taken to be meant"
    if job.case is not None or (subject.function is None and subject.reference is None):
        return
    if job.example is None:
        return
    if not maker.shapes[0]:
        yield "only the example's sizes were tried: a reference would show which others are valid"
    elif frozen := maker.roles(maker.standard(0)).frozen:
        yield f"{listed(frozen)} stayed as given: their values seem to depend on each other"
