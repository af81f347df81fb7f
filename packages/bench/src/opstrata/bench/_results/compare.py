"""Which kernels got slower or wrong between two runs."""

from dataclasses import dataclass
from typing import Literal

from opstrata.bench._results.ratios import paired_ratio
from opstrata.bench._results.records import CaseResult, Row
from opstrata.bench._results.results import Results
from opstrata.bench._results.timing import Timing

ChangeKind = Literal[
    "slower", "wrong", "busy", "faster", "mended", "unclear", "appeared", "vanished"
]
FAILING = ("slower", "wrong", "busy")


@dataclass(frozen=True)
class Change:
    """One difference between two runs.

    `ratio` is the new median over the old. `kernel` is None for a whole case.
    """

    kind: ChangeKind
    op: str
    dtype: str
    label: str
    kernel: str | None = None
    ratio: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Comparison:
    """What changed between two runs, and how many pairs of timings were `compared`."""

    changes: tuple[Change, ...]
    compared: int
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """False if a kernel is slower or wrong, or if times could not be compared."""
        return self.compared > 0 and all(change.kind not in FAILING for change in self.changes)


def compare(old: Results, new: Results, threshold: float) -> Comparison:
    """Only kernels are judged; torch's baselines and peers are not the project's to mend."""
    before, after = ({case.key: case for case in run.cases} for run in (old, new))
    changes = [Change("vanished", *key) for key in before if key not in after]
    compared = 0
    for key, case in after.items():
        earlier = before.get(key)
        if earlier is None:
            changes.append(Change("appeared", *key))
        was_busy = earlier is not None and (earlier.was_busy or case.was_busy)
        if was_busy:
            run = "new" if case.was_busy else "old"
            changes.append(Change("busy", *key, note=f"the {run} run lacked its cores; repeat it"))
        rows = [*case.rows, *(earlier.rows if earlier else ())]
        for name in dict.fromkeys(row.name for row in rows if row.role == "kernel"):
            was = earlier.row(name) if earlier else None
            now = case.row(name)
            if earlier and was and now and was.timing and now.timing:
                if was_busy:
                    continue
                compared += 1
                change = _speed(earlier, case, name, was.timing, now.timing, threshold)
            else:
                change = _status(case, name, was, now, is_new=earlier is None)
            if change is not None:
                changes.append(change)
        if earlier and not was_busy and (change := _selection(earlier, case, threshold)):
            changes.append(change)
    return Comparison(tuple(changes), compared, _warnings(old, new))


def _status(
    case: CaseResult, name: str, was: Row | None, now: Row | None, is_new: bool
) -> Change | None:
    before, after = (row.status if row else "skipped" for row in (was, now))
    if after != "wrong" and (before == after or is_new):
        return None
    kind: ChangeKind
    if after == "wrong":
        kind = "wrong"
    elif after == "skipped":
        kind = "vanished"
    else:
        kind = "mended" if before == "wrong" else "appeared"
    note = now.note if now else ""
    return Change(kind, *case.key, name, note=f"in both runs: {note}" if before == after else note)


def _selection(old: CaseResult, new: CaseResult, threshold: float) -> Change | None:
    """A call also gets slower when a slower kernel comes to serve it."""
    was, now = (next((row for row in case.rows if row.selected), None) for case in (old, new))
    if not (was and now and was.timing and now.timing) or was.name == now.name:
        return None
    return _speed(old, new, f"{was.name} -> {now.name}", was.timing, now.timing, threshold)


def _speed(
    old: CaseResult, new: CaseResult, name: str, was: Timing, now: Timing, threshold: float
) -> Change | None:
    """A time has changed only if it has beside each kind of fixed work, and on the clock too."""
    changes = [paired_ratio(now, None) / paired_ratio(was, None)]
    on_the_clock, limit = changes[0].median, 1 + threshold
    if shared := old.control.keys() & new.control.keys():  # A GPU has no neighbours.
        changes = [
            paired_ratio(now, new.control[work]) / paired_ratio(was, old.control[work])
            for work in shared
        ]
    low, high = min(each.low for each in changes), max(each.high for each in changes)
    if on_the_clock < 1 / limit and high < 1 / limit:
        return Change("faster", *new.key, name, on_the_clock)
    if on_the_clock <= limit:
        return None
    if low > limit:
        return Change("slower", *new.key, name, on_the_clock)
    note = f"allowing for the noise and the machine's speed, {low:.2f}x to {high:.2f}x"
    return Change("unclear", *new.key, name, on_the_clock, note)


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
