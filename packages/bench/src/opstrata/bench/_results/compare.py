"""Which kernels got slower or wrong between two runs."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from opstrata.bench._results.records import COMPILED, CaseResult, Row, Timing
from opstrata.bench._results.results import Results

Kind = Literal["slower", "wrong", "faster", "mended", "unclear", "appeared", "vanished"]


@dataclass(frozen=True)
class Change:
    """`ratio` is the new median over the old. `kernel` is None for a whole case."""

    kind: Kind
    op: str
    dtype: str
    label: str
    kernel: str | None = None
    ratio: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Comparison:
    changes: tuple[Change, ...]
    compared: int
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(change.kind in ("slower", "wrong") for change in self.changes)


def compare(old: Results, new: Results, threshold: float) -> Comparison:
    """Only kernels are judged; torch's baselines and peers are not the project's to mend."""
    before, after = ({case.key: case for case in run.cases} for run in (old, new))
    changes, compared = [Change("vanished", *key) for key in before if key not in after], 0
    for key, case in after.items():
        earlier = before.get(key)
        if earlier is None:
            changes.append(Change("appeared", *key))
        rows = [*case.rows, *(earlier.rows if earlier else ())]
        for name in dict.fromkeys(row.name for row in rows if row.role == "kernel"):
            was, now = earlier.row(name) if earlier else None, case.row(name)
            if earlier and was and now and was.timing and now.timing:
                compared += 1
                change = _speed(earlier, case, name, was.timing, now.timing, threshold)
            else:
                change = _status(case, name, was, now, is_new=earlier is None)
            changes += [change] if change else []
        if earlier and (change := _selection(earlier, case, threshold)):
            changes.append(change)
    return Comparison(tuple(changes), compared, _warnings(old, new))


def _status(
    case: CaseResult, name: str, was: Row | None, now: Row | None, is_new: bool
) -> Change | None:
    before, after = (row.status if row else "skipped" for row in (was, now))
    if before == after or (is_new and after != "wrong"):
        return None
    kind: Kind = "mended" if before == "wrong" else "appeared"
    kind = "wrong" if after == "wrong" else "vanished" if after == "skipped" else kind
    return Change(kind, *case.key, name, note=now.note if now else "")


def _selection(old: CaseResult, new: CaseResult, threshold: float) -> Change | None:
    """A call also gets slower when a slower kernel comes to serve it."""
    was, now = (next((row for row in case.rows if row.selected), None) for case in (old, new))
    if not (was and now and was.timing and now.timing) or was.name == now.name:
        return None
    return _speed(old, new, f"{was.name} -> {now.name}", was.timing, now.timing, threshold)


def _speed(
    old: CaseResult, new: CaseResult, name: str, was: Timing, now: Timing, threshold: float
) -> Change | None:
    ratio = now.median_us / was.median_us
    limit = (1 + threshold) * (1 + math.hypot(was.spread, now.spread) / 2)
    drift = _drift(old, new, "median_us")
    if ratio < 1 / (1 + threshold) and ratio / drift < 1 / limit and now.high_us < was.low_us:
        return Change("faster", *new.key, name, ratio)
    if ratio <= 1 + threshold:
        return None
    if ratio / drift <= 1 + threshold:
        return Change(
            "unclear", *new.key, name, ratio, f"other work also took {drift:.2f}x as long"
        )
    best = now.min_us / was.min_us / _drift(old, new, "min_us")
    if min(ratio / drift, best) <= limit or now.low_us <= was.high_us:
        return Change("unclear", *new.key, name, ratio, "that is within the noise")
    return Change("slower", *new.key, name, ratio)


def _drift(old: CaseResult, new: CaseResult, statistic: str) -> float:
    """How much longer the machine took for the other work in the same rounds."""

    def ratios(before: Mapping[str, Timing], after: Mapping[str, Timing]) -> dict[str, float]:
        both = before.keys() & after.keys()
        return {n: getattr(after[n], statistic) / getattr(before[n], statistic) for n in both}

    control = list(ratios(old.control, new.control).values())
    if not control:  # A GPU has no neighbours.
        return 1.0
    baselines = ratios(
        *(
            {r.name: r.timing for r in c.rows if r.role == "baseline" and r.timing}
            for c in (old, new)
        )
    )
    # torch.compile's work is the most like a kernel's. But baselines change with the reference and
    # with torch, so the fixed work bounds what they may excuse.
    drift = max(statistics.median([*control, *baselines.values()]), baselines.get(COMPILED, 0.0))
    return min(max(drift, min(control)), 1.1 * max(control))


def _warnings(old: Results, new: Results) -> tuple[str, ...]:
    found = []
    for what, keys, before, after in (
        ("hardware", ("kind", "name", "multiprocessors", "threads"), old.hardware, new.hardware),
        ("software", ("torch", "triton", "cuda", "hip"), old.versions, new.versions),
    ):
        differing = [key for key in keys if before.get(key) != after.get(key)]
        if differing:
            told = "; ".join(
                f"{key} was {before.get(key)}, is {after.get(key)}" for key in differing
            )
            found.append(f"the {what} differs ({told})")
    return tuple(found)
