"""Run a job's cases as a stream of events, and fold those into results.

The stream can be cut by a crash and taken up by another process, given the events so far.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from opstrata.bench._errors import UsageError, unknown
from opstrata.bench._lookup import dtype_name
from opstrata.bench._verify._baseline import Baseline, Refused
from opstrata.bench._verify._call import Declined, Failed
from opstrata.bench._verify._case import ALL, Case
from opstrata.bench._verify._checks import TOO_SLOW, Checker, Invalid
from opstrata.bench._verify._inputs import Inputs, fingerprint
from opstrata.bench._verify._job import Job, Variant
from opstrata.bench._verify._plan import Plan, contract_cases
from opstrata.bench._verify._report import Failure, Result
from opstrata.bench._verify._subject import Fault
from opstrata.bench._verify._target import Target, threads
from opstrata.bench._verify._tensors import tensors_of
from opstrata.emulator import is_emulated
from opstrata.platforms import get_platform

# Past this many failures the verdict is clear, and the costly cases cannot be the smallest.
_ENOUGH_FAILURES = 12
MAX_HANGS = 6
_SHRINKING_RUNS = 24


@dataclass(frozen=True)
class Started:
    variant: int
    case: str
    rank: tuple[int, int]
    slow: bool  # It may compile.


@dataclass(frozen=True)
class Finished:
    """With neither a fault nor a reason for declining, the case passed."""

    variant: int
    case: str
    fault: Fault | None = None
    declined: str | None = None
    rank: tuple[int, int] = (0, 0)  # The lower, the simpler the case.
    arguments: str = ""
    counts: bool = (
        True  # False for a case that proved invalid, or was tried only to shrink another.
    )
    ran_on: str = ""
    interpreted: bool = False
    notes: frozenset[str] = frozenset()


Event = Started | Finished


def run_job(job: Job, earlier: Sequence[Finished] = ()) -> Iterator[Event]:
    # The verifier's tensors are small, so on a busy machine threads only wait for one another.
    with threads(1) as before:
        yield from _run_variants(job, earlier, before)


def _run_variants(job: Job, earlier: Sequence[Finished], kernel_threads: int) -> Iterator[Event]:
    seen: set[str] = set()
    history = list(earlier)
    for number, variant in enumerate(job.variants()):
        inputs = job.inputs(variant)
        target = Target(job.subject, job.kernel, job.device, variant.signature, kernel_threads)
        try:
            cases, identity = _cases(job, inputs, target, len(seen))
        except Refused as error:
            yield Finished(number, "", declined=f"the generator or the reference raises {error}")
            continue
        if identity not in seen or job.calls:  # An op on integers is the same in every dtype.
            seen.add(identity)
            cases = [case.but(format=variant.format) for case in cases]
            yield from _Series(job, number, target, inputs, history).run(cases)


def _cases(job: Job, inputs: Inputs, target: Target, turn: int) -> tuple[list[Case], str]:
    if job.calls:
        cases = [
            inputs.standard(index).but(shape=0, prepare=index < 4)
            for index in range(len(inputs.shapes))
        ]
        return [case for case in cases if job.case in (None, case)], ""
    if job.case is not None:
        return [job.case], _checked_identity(job.case, inputs)
    if job.subject.op is None:
        return contract_cases(inputs), str(turn)
    baseline = Baseline(inputs, target.may_serve)
    return Plan(baseline, turn).cases(), fingerprint(baseline.arguments)


def _checked_identity(case: Case, inputs: Inputs) -> str:
    if case.shape >= len(inputs.shapes):
        raise UsageError(f"{inputs.subject.name} has no standard shape#{case.shape}")
    try:
        arguments = inputs.make(case.but(values=(), layouts=()))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{inputs.subject.name} has no case {str(case)!r}: {error}") from None
    for name, _ in (*case.layouts, *case.values):
        if name != ALL and name not in tensors_of(arguments):
            raise unknown("tensor argument", name, tensors_of(arguments))
    return fingerprint(arguments)


class _Series:
    """The cases of one variant."""

    def __init__(
        self, job: Job, number: int, target: Target, inputs: Inputs, history: list[Finished]
    ) -> None:
        self._job, self._number, self._history = job, number, history
        self._target = target
        self._checker = Checker(self._target, inputs)
        self._done = {event.case: event for event in history if event.variant == number}

    def run(self, cases: Sequence[Case]) -> Iterator[Event]:
        too_large: dict[str, int] = {}
        failed: list[tuple[Case, Finished]] = []
        for case in cases:
            size = dict(case.sizes).get(case.grown or "", 0)
            if str(case) in self._done:
                event = self._done[str(case)]
            elif self._is_pointless(case, [event for _, event in failed]):
                yield (event := Finished(self._number, str(case), declined="others had failed"))
            elif case.grown and size >= too_large.get(case.grown, size + 1):
                yield (event := Finished(self._number, str(case), declined=TOO_SLOW))
            else:
                event = yield from self._one(case, counts=True)
            if event.declined == TOO_SLOW and case.grown and size:
                too_large[case.grown] = size
            failed += [(case, event)] * (event.fault is not None)
        failed.sort(key=lambda pair: pair[1].rank)
        known = {e.fault.kind for e in self._history if e.fault and e.variant < self._number}
        for case, event in failed if self._job.case is None and not self._job.calls else ():
            if event.fault and event.fault.kind not in {*known, "crash", "hang", "compiled"}:
                known.add(event.fault.kind)
                yield from self._shrink(case, event.fault.kind)

    def _is_pointless(self, case: Case, failed: list[Finished]) -> bool:
        if case.check and any(event.case == str(case.but(check=None)) for event in failed):
            return True
        hangs = sum(event.fault is not None and event.fault.kind == "hang" for event in failed)
        return hangs >= MAX_HANGS or bool(case.grown and len(failed) >= _ENOUGH_FAILURES)

    def _budget(self, case: Case) -> int:
        """In lanes, the emulator's unit of work. Only the first format goes all the way up."""
        if self._job.case is not None or self._job.calls:
            return 30_000_000_000
        if case.grown is None:
            return 3_000_000_000
        return 300_000_000 if self._number else 600_000_000

    def _shrink(self, case: Case, kind: str) -> Iterator[Event]:
        if self._job.subject.op is None:
            return
        left, queue = _SHRINKING_RUNS, list(_simpler(case))
        while queue and left:
            simpler = queue.pop(0)
            event = self._done.get(str(simpler))
            if event is None:
                left -= 1
                event = yield from self._one(simpler, counts=False)
            if event.fault is not None and event.fault.kind == kind:
                queue = list(_simpler(simpler))

    def _one(self, case: Case, counts: bool) -> Generator[Event, None, Finished]:
        target, checker = self._target, self._checker
        kernel = self._job.kernel
        slow = (
            case.check == "compiled"
            or bool(kernel and kernel.prepare and case.prepare)
            or bool(self._job.calls)
        )
        yield Started(
            self._number, str(case), (case.intricacy, sum(n for _, n in case.sizes)), slow
        )
        event = Finished(self._number, str(case), counts=counts)
        try:
            checker.check(case, self._budget(case))
        except Failed as failure:
            event = replace(event, fault=failure.fault, arguments=checker.described)
        except Declined as reason:
            event = replace(event, declined=str(reason))
        except Invalid as reason:
            asked = self._job.case is not None or bool(self._job.calls)
            event = replace(event, declined=f"the op refuses it ({reason})", counts=asked)
        name = (target.stand_in or get_platform(target.device)).name
        ran_on = f"on {target.device}"
        is_on_emulated_gpu = target.device.type == "cuda" and is_emulated()
        if is_on_emulated_gpu:
            ran_on = f"emulated as {name}"
        elif target.stand_in is not None or target.emulated:
            ran_on = "emulated" if target.emulated else "on cpu"
            if target.stand_in is not None:
                ran_on += f" as {name}"
        event = replace(
            event,
            rank=(case.intricacy, checker.elements),
            ran_on=ran_on,
            interpreted=target.emulated or target.stand_in is not None or is_on_emulated_gpu,
            notes=frozenset(checker.remarks),
        )
        self._done[str(case)] = event
        self._history.append(event)
        yield event
        return event


def _simpler(case: Case) -> Iterator[Case]:
    case = case.but(prepare=False)
    for part in ("layouts", "values", "options"):
        pairs = getattr(case, part)
        yield from (case.but(**{part: (*pairs[:i], *pairs[i + 1 :])}) for i in range(len(pairs)))
    if case.draw:
        yield case.but(draw=0)
    for key, size in case.sizes:
        smaller = [n for n in (1, 2, 3, 8, 33) if n < size] + [size // 2] * (size > 66)
        yield from (case.resized(**{key: n}) for n in smaller)


def results_of(job: Job, events: Iterable[Finished]) -> list[Result]:
    variants, grouped = job.variants(), dict[int, dict[str, Finished]]()
    for event in events:
        grouped.setdefault(event.variant, {})[event.case] = event
    results = [_result(job, variants[n], list(own.values())) for n, own in sorted(grouped.items())]
    if results:
        return results
    dtypes = ", ".join(map(dtype_name, job.dtypes))
    return [
        Result(job.subject.name, job.kernel_name, dtypes, declined={"it claims no such format": 1})
    ]


def _result(job: Job, variant: Variant, events: list[Finished]) -> Result:
    names = job.subject.name, job.kernel_name, dtype_name(variant.dtype)
    faults = sorted(((e.fault, e) for e in events if e.fault), key=lambda pair: pair[1].rank)
    counts, failures = Counter(fault.kind for fault, event in faults if event.counts), {}
    for fault, event in faults:
        if fault.kind not in failures:
            failures[fault.kind] = Failure(
                *names,
                kind=fault.kind,
                message=fault.message,
                case=event.case,
                arguments=event.arguments,
                seed=job.seed,
                count=counts[fault.kind] or 1,
                command=job.command(variant, event.case),
            )
    counted = [event for event in events if event.counts]
    ran = [event for event in events if event.ran_on]
    declined = Counter(event.declined for event in counted if event.declined)
    return Result(
        *names,
        format=variant.label,
        ran_on=ran[-1].ran_on if ran else f"on {job.device}",
        interpreted=any(event.interpreted for event in events),
        passed=sum(event.fault is None and event.declined is None for event in counted),
        failures=tuple(failures.values()),
        declined=_few(declined) if counted else {"no case is valid": 1},
        notes=tuple(sorted({note for event in events for note in event.notes})),
    )


def _few(reasons: Counter[str]) -> dict[str, int]:
    """A `when` may put sizes in its reason, which makes each one different."""
    common = dict(reasons.most_common(4))
    rest = reasons.total() - sum(common.values())
    return {**common, "other reasons": rest} if rest else common
