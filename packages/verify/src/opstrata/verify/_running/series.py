"""Run the cases of one dtype and format, in an order that keeps one failure from hiding others."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from opstrata.harness.nesting import Arguments
from opstrata.harness.text import listed
from opstrata.verify._assumptions import Premise
from opstrata.verify._checks.trial import Trial
from opstrata.verify._findings import NOT_TRIED, Fault, Kind, TooLarge
from opstrata.verify._inputs.case import Case, Check
from opstrata.verify._planning.baseline import Baseline
from opstrata.verify._planning.planner import Planner
from opstrata.verify._planning.tiling import Tiling
from opstrata.verify._running.attempts import Attempts
from opstrata.verify._running.causes import with_cause, within
from opstrata.verify._running.events import Event, Finished, note
from opstrata.verify._running.job import Job

MAX_HANGS = 6
# Past this many failures as one size grows, a larger case would only cost more to say the same.
_ENOUGH_FAILURES = 4
_SHRINKING_RUNS = 24
_OF_VALUES = (Premise.FINITE, Premise.USUAL_INTEGERS)
_NOT_SHRUNK = (Kind.CRASH, Kind.HANG, Kind.COMPILED)

CaseRun = Generator[Event, None, Finished]  # Yields a case's events, and returns how it ended.


class Series:
    """Runs the cases of the variant with this `number`, whose format has the number `format_`.

    `history` holds the job's events so far, from this process or an earlier one, and is added to.
    """

    def __init__(
        self, job: Job, number: int, format_: int, trial: Trial, history: list[Finished]
    ) -> None:
        self._job, self._number, self._format, self._history = job, number, format_, history
        self._maker, self._target = trial.maker, trial.target
        self._attempts = Attempts(job, number, trial)
        self._done = {event.case: event for event in history if event.variant == number}
        self._aside: dict[str, Finished] = {}  # Cases that were tried only to explain others.
        self._seen: dict[str, Case] = {}

    def run_given(
        self, cases: Sequence[Case], arguments: Arguments | None = None
    ) -> Iterator[Event]:
        """Just these cases. With `arguments`, less what is assumed, or found to be, of those."""
        for index, case in enumerate(cases):
            self._attempts.done, self._attempts.planned = index, len(cases)
            yield from self._run(case if arguments is None else self._worth_trying(case, arguments))
        self._attempts.require_health()

    def run_planned(self, baseline: Baseline, turn: int) -> Iterator[Event]:
        """Run the planner's cases, then each autotuner config, and then shrink the failures."""
        self._attempts.trust(baseline.arguments)
        yield from self._settle_on_a_base(baseline)
        planner = Planner(baseline, turn)
        if self._job.is_quick:
            cases = [*baseline.standard[:1], *planner.quick()]
        else:
            cases = [*baseline.standard, *planner.full()]
        if self._job.example is not None:  # As it is, however large.
            example = self._maker.standard(0)
            cases = [example, example.but(check=Check.EXAMPLE), *cases]
        yield from self._run_each(cases, baseline)
        yield from self._run_each(self._tiled_cases(baseline, turn), baseline)
        if turn == 0 and self._target.most_configs > 1:
            for config in range(1, self._target.most_configs + 1):
                yield from self._run(baseline.base.but(config=config))
        yield from self._shrink_each_kind()
        self._attempts.require_health()
        if self._has_bugs():
            yield from (note(self._number, guess) for guess in self._maker.guesses())
        if absent := baseline.absent_tensors():
            yield note(self._number, f"{NOT_TRIED}{listed(absent)}, which no call gives")
        if baseline.unvaried:
            names = listed(dict.fromkeys(baseline.unvaried))
            yield note(self._number, f"{NOT_TRIED}another {names}, which the reference ignores")

    def _run_each(self, cases: Sequence[Case], baseline: Baseline) -> Iterator[Event]:
        too_large: dict[str, int] = {}
        first = self._attempts.planned
        for index, planned in enumerate(cases, first):
            self._attempts.done, self._attempts.planned = index, first + len(cases)
            case = self._worth_trying(planned, baseline.arguments)
            size = dict(case.sizes).get(case.grown or "", 0)
            if case.is_tentative and not (yield from self._is_meant(case)):
                continue
            if self._is_pointless(case):
                yield from self._skip(case, "others had failed")
            elif case.grown in too_large and size >= too_large[case.grown]:
                yield from self._skip(case, str(TooLarge()))
            else:
                event = yield from self._run_or_round(case, baseline)
                if event.is_too_large and case.grown and size:
                    too_large[case.grown] = size
                for suspect in event.suspects:
                    yield from self._run(suspect)

    def _is_meant(self, case: Case) -> Generator[Event, None, bool]:
        """Whether it is right for such a shape. Only the emulator makes it safe to try."""
        plain = self._in_format(case).but(layouts=())
        if not self._target.is_emulated or self._has_bugs():
            return False
        if (yield from self._passes(plain)):
            return True
        event = self._aside.get(str(plain))
        if event is not None and event.fault is not None and event.fault.raised is None:
            message = f"it does not refuse this shape, which the reference takes: {event.fault}"
            hazard = Fault(Kind.UNCHECKED_SHAPE, f"at {plain}, {message}")
            event = replace(event, fault=None, skip_reason="it is not meant", counts=False)
            del self._aside[str(plain)]
            yield self._record(replace(event, hazards=(hazard,)))
        return False

    def _has_bugs(self) -> bool:
        return any(event.fault and not event.assumptions for event in self._done.values())

    def _tiled_cases(self, baseline: Baseline, turn: int) -> list[Case]:
        runs = [
            (self._seen[text], event.effort)
            for text, event in self._done.items()
            if event.passed and event.effort is not None and text in self._seen
        ]
        tiling = Tiling(baseline, runs, self._job.is_quick)
        if self._job.is_quick:
            return [] if turn else list(tiling.square())
        return [*tiling.square(), *([] if turn else tiling.others())]

    def _settle_on_a_base(self, baseline: Baseline) -> Iterator[Event]:
        """Layouts and values are tried at a size that passes, or that size would fail them all."""
        base, width = baseline.base, baseline.sizes.width
        if (yield from self._run(base.but(is_worth_preparing=True))).passed:
            return
        rounder = [] if width is None else baseline.sizes.rounder(base, width)
        for case in (*rounder, baseline.aligned, *baseline.standard):
            if (yield from self._run(case)).passed:
                baseline.depart_from(case)
                return

    def _worth_trying(self, case: Case, arguments: Arguments) -> Case:
        """Less what is assumed, and less the layouts that are known to fail or to be refused."""
        known = [
            assumption
            for event in self._done.values()
            for assumption in event.assumptions
            # A launcher that refuses one layout may still be silently wrong in the next.
            if assumption.premise not in _OF_VALUES and (event.fault or case.intricacy > 2)
        ]
        return within(case, self._maker.assumptions.and_also(known), arguments)

    def _is_pointless(self, case: Case) -> bool:
        """Whether earlier failures already say all that this case could."""
        plain = self._done.get(str(self._in_format(case).but(check=None, along=None)))
        if case.check is not None and plain is not None and plain.fault is not None:
            return True
        bugs = {text: e.fault for text, e in self._done.items() if e.fault and not e.assumptions}
        if sum(fault.kind == Kind.HANG for fault in bugs.values()) >= MAX_HANGS:
            return True
        alike = [t for t in bugs if t in self._seen and self._seen[t].grown == case.grown]
        return case.grown is not None and len(alike) >= _ENOUGH_FAILURES

    def _run_or_round(self, case: Case, baseline: Baseline) -> CaseRun:
        """A size that the kernel refuses is rounded up until it is taken."""
        event = yield from self._run(case)
        if event.is_refused and not event.assumptions and case.grown in dict(case.sizes):
            assert case.grown is not None
            for rounder in baseline.sizes.rounder(case, case.grown):
                event = yield from self._run(rounder)
                if not event.is_refused:
                    break
        return event

    def _in_format(self, case: Case) -> Case:
        return case.but(format=self._format)

    def _run(self, case: Case, counts: bool = True) -> CaseRun:
        """Each case runs once, however often it is asked for."""
        case = self._in_format(case)
        self._seen[str(case)] = case
        known = event = self._done.get(str(case))
        if event is None:
            event = self._aside.pop(str(case), None)
            if event is None:
                event = yield from self._attempts.attempt(case)
            event = replace(event, counts=event.counts and counts)
        if event.fault is not None and not event.is_explained:
            event = yield from with_cause(case, event, self._maker, self._passes)
        if event is not known:
            yield self._record(event)
        return event

    def _passes(self, case: Case) -> Generator[Event, None, bool]:
        event = self._done.get(str(case)) or self._aside.get(str(case))
        if event is None:
            event = self._aside[str(case)] = yield from self._attempts.attempt(case)
        return event.passed

    def _skip(self, case: Case, reason: str) -> Iterator[Event]:
        text = str(self._in_format(case))
        if text not in self._done:
            yield self._record(Finished(self._number, text, skip_reason=reason))

    def _record(self, event: Finished) -> Finished:
        self._done[event.case] = event
        self._history.append(event)
        return event

    def _shrink_each_kind(self) -> Iterator[Event]:
        """Find a small case for each way of failing that no earlier variant has shown."""
        shown = {event.failure_key for event in self._history if event.variant < self._number}
        failures = [e for e in self._done.values() if e.fault and e.case in self._seen]
        for event in sorted(failures, key=lambda event: event.complexity):
            case = self._seen[event.case]
            if event.failure_key in shown or event.fault is None or event.fault.kind in _NOT_SHRUNK:
                continue
            shown.add(event.failure_key)
            if case.along is None and not self._job.is_quick:
                yield from self._shrink(case, event)

    def _shrink(self, case: Case, failure: Finished) -> Iterator[Event]:
        queue = list(_simpler(case))
        for _ in range(_SHRINKING_RUNS):
            if not queue:
                return
            simpler = queue.pop(0)
            if (yield from self._run(simpler, counts=False)).failure_key == failure.failure_key:
                queue = list(_simpler(simpler))


def _simpler(case: Case) -> Iterator[Case]:
    case = case.but(is_worth_preparing=False)
    for part in ("layouts", "values", "options"):
        pairs = getattr(case, part)
        for index in range(len(pairs)):
            yield case.but(**{part: (*pairs[:index], *pairs[index + 1 :])})
    if case.draw:
        yield case.but(draw=0)
    for key, size in case.sizes:
        smaller = [each for each in (1, 2, 3, 8, 33) if each < size]
        if size > 66:
            smaller.append(size // 2)
        yield from (case.resized(**{key: each}) for each in smaller)
