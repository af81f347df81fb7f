"""Fold a job's events into its results."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

from opstrata.harness.text import dtype_name
from opstrata.verify._assumptions import phrased, spelled
from opstrata.verify._findings import Fault
from opstrata.verify._report.records import Failure, Finding, Hazard, Result
from opstrata.verify._running.events import Finished
from opstrata.verify._running.job import Job, Variant
from opstrata.verify._running.repeating import command_for, script_for

F = TypeVar("F", bound=Finding)

_MOST_REASONS = 4


def results_of(job: Job, events: Iterable[Finished]) -> list[Result]:
    """One for each dtype and format that ran."""
    variants = job.variants()
    latest: dict[int, dict[str, Finished]] = {}
    for event in events:
        latest.setdefault(event.variant, {})[event.case] = event
    if not latest or not variants:
        dtypes, reasons = ", ".join(map(dtype_name, job.dtypes)), {"it claims no such format": 1}
        return [Result(job.subject.name, job.kernel_name, dtypes, declined=reasons)]
    return [
        _result(job, variants[number], sorted(own.values(), key=lambda event: event.complexity))
        for number, own in sorted(latest.items())
    ]


def _result(job: Job, variant: Variant, events: list[Finished]) -> Result:
    """`events` go from the simplest case up."""
    counted = [event for event in events if event.counts]
    ran = [event for event in events if event.ran_on]
    failures, hazards = _findings(job, variant, events)
    passed = [event for event in counted if event.passed]
    unchecked = Counter(str(event.skip_reason) for event in counted if event.is_unchecked)
    if passed and not failures and not unchecked:
        if all(event.is_empty for event in passed):
            unchecked["only calls with no elements could run"] = 1
        elif job.subject.reference is not None and not any(each.has_compared for each in passed):
            unchecked["no value could be compared with the reference's"] = 1
    skipped = Counter(e.skip_reason for e in counted if e.skip_reason and not e.is_unchecked)
    launches = [event.has_launched for event in ran if event.has_launched is not None]
    return Result(
        job.subject.name,
        job.kernel_name,
        dtype_name(variant.dtype),
        format=variant.label,
        ran_on=max(ran, key=lambda e: bool(e.has_launched)).ran_on if ran else f"on {job.device}",
        interpreted=any(event.is_emulated for event in events),
        passed=len(passed),
        failures=tuple(failures),
        declined=_few(unchecked + skipped) if counted else {"no case is valid": 1},
        notes=tuple(sorted({text for event in events for text in event.notes})),
        hazards=tuple(hazards),
        unchecked=tuple(unchecked),
        assumed=job.assumptions.words(),
        assumes=tuple(spelled(a for event in events if event.fault for a in event.assumptions)),
        refuses=tuple(_refusals(counted)),
        has_reference=job.subject.reference is not None,
        launched_nothing=bool(passed) and bool(launches) and not any(launches),
    )


def _findings(
    job: Job, variant: Variant, events: list[Finished]
) -> tuple[list[Failure], list[Hazard]]:
    """The simplest case of each way of failing, bugs before assumptions, and of each hazard."""
    failures: dict[Hashable, list[tuple[Fault, Finished]]] = {}
    hazards: dict[Hashable, list[tuple[Fault, Finished]]] = {}
    for event in sorted(events, key=lambda event: bool(event.assumptions)):
        if event.fault is not None:
            failures.setdefault(event.failure_key, []).append((event.fault, event))
        for hazard in event.hazards:
            hazards.setdefault((hazard.kind, hazard.place), []).append((hazard, event))
    found = [_finding(Failure, job, variant, alike) for alike in failures.values()]
    if job.is_strict:
        found += [_finding(Failure, job, variant, alike) for alike in hazards.values()]
    return found, [_finding(Hazard, job, variant, alike) for alike in hazards.values()]


def _finding(record: type[F], job: Job, variant: Variant, alike: list[tuple[Fault, Finished]]) -> F:
    fault, event = alike[0]
    finding = record(
        job.subject.name,
        job.kernel_name,
        dtype_name(variant.dtype),
        kind=fault.kind.value,
        message=fault.message,
        case=event.case,
        arguments=event.arguments,
        seed=job.seed,
        count=len({each.case for _, each in alike if each.counts}) or 1,
        command=command_for(job, variant, event.case),
        place=fault.place,
        assumes=tuple(spelled(event.assumptions)) if fault is event.fault else (),
    )
    finding._keep_script(lambda: script_for(job, variant, finding))
    return finding


def _refusals(events: list[Finished]) -> list[str]:
    """In words: the layouts that it refuses, and the simplest call for each other refusal."""
    refused = [event for event in events if event.is_refused]
    taken = {word for event in events if event.passed for word in event.case.split()}
    layouts = spelled(each for event in refused for each in event.assumptions)
    found = [f"layouts other than {phrased(layouts)}"] if layouts else []
    simplest: dict[str, str] = {}
    for event in refused:
        if not event.assumptions:
            words = event.case.split()
            unusual = [word for word in words if word not in taken]
            unusual = unusual or [word for word in words if not re.fullmatch(r"\w+=\d+", word)]
            simplest.setdefault(event.refused_at, " ".join(unusual) or event.case)
    return found + [f"{case} (at {place})" if place else case for place, case in simplest.items()]


def _few(reasons: Counter[str]) -> dict[str, int]:
    """A `when` may put sizes in its reason, which makes each one different."""
    common = dict(reasons.most_common(_MOST_REASONS))
    rest = reasons.total() - sum(common.values())
    return {**common, "other reasons": rest} if rest else common
