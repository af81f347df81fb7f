"""From timings to a profile's rules."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opstrata.bench._results.ratios import Ratio, paired_ratio
from opstrata.bench._results.records import CaseResult
from opstrata.bench._results.timing import Timing
from opstrata.harness.lookup import AnyOp

# A gain below this would not survive the next run, whatever this one's spread.
LEAST_GAIN = 0.05


@dataclass(frozen=True)
class RuleFormat:
    """What a rule matches, and how it counts tokens."""

    op: AnyOp
    dtypes: tuple[tuple[str, str], ...]
    token_argument: str | None
    row_dims: int


@dataclass(frozen=True)
class Decision:
    """The kernel for one format and one range of token counts, and why.

    `kernel` is None where no rule is needed or possible. Times are totals over all calls.
    """

    format: RuleFormat
    kernel: str | None
    because: str
    min_tokens: int
    max_tokens: int | None
    calls: int
    before_us: float
    after_us: float

    def as_rule(self) -> dict[str, object]:
        return {
            "op": self.format.op.name,
            "kernel": self.kernel,
            "dtypes": dict(self.format.dtypes),
            "token_argument": self.format.token_argument,
            "row_dims": self.format.row_dims,
            "min_tokens": self.min_tokens,
            "max_tokens": self.max_tokens,
        }


def decide(measured: Iterable[tuple[RuleFormat, CaseResult]]) -> list[Decision]:
    """Ranges meet at the geometric mean of the counts measured, and cover all counts."""
    groups: dict[RuleFormat, dict[int, list[CaseResult]]] = defaultdict(lambda: defaultdict(list))
    wrong: dict[str, set[str]] = defaultdict(set)
    for format_, case in measured:
        groups[format_][case.tokens].append(case)
        wrong[case.op].update(row.name for row in case.rows if row.status == "wrong")
    decisions: list[Decision] = []
    for format_, by_tokens in groups.items():
        counts, first = sorted(by_tokens), 0
        for tokens, following in zip(counts, [*counts[1:], None], strict=True):
            last = None if following is None else math.isqrt(tokens * following)
            cases = by_tokens[tokens]
            kernel, because, before, after = _winner(format_.op, cases, wrong[format_.op.name])
            calls = sum(case.count for case in cases)
            new = Decision(format_, kernel, because, first, last, calls, before, after)
            if first and (decisions[-1].kernel, decisions[-1].because) == (kernel, because):
                old = decisions.pop()
                new = replace(
                    old,
                    max_tokens=last,
                    calls=old.calls + calls,
                    before_us=old.before_us + before,
                    after_us=old.after_us + after,
                )
            decisions.append(new)
            first = (last or 0) + 1
    return decisions


def fallbacks(measured: Iterable[tuple[RuleFormat, CaseResult]]) -> list[dict[str, object]]:
    """Rules that keep an op's wrong kernels from the calls that no other rule serves."""
    wrong: dict[AnyOp, set[str]] = defaultdict(set)
    for format_, case in measured:
        wrong[format_.op].update(row.name for row in case.rows if row.status == "wrong")
    rules = []
    for op, names in wrong.items():
        if not names:
            continue
        any_call = RuleFormat(op, dtypes=(), token_argument=None, row_dims=0)
        for kernel in op.kernels.values():
            if kernel.name not in names and kernel.prepare is None:
                rules.append(Decision(any_call, kernel.name, "", 0, None, 0, 0, 0).as_rule())
    return rules


def _winner(
    op: AnyOp, cases: Sequence[CaseResult], wrong: set[str]
) -> tuple[str | None, str, float, float]:
    """The kernel, the reason, and the time of these calls without and with the profile."""
    defaults = [_default(op, case, set()) for case in cases]
    incumbents = [_default(op, case, wrong) for case in cases]

    def total(kernel: str | None) -> Ratio:
        """The time of all these calls. Where a kernel cannot serve one, the incumbent does."""
        median = low = high = 0.0
        for case, incumbent in zip(cases, incumbents, strict=True):
            usual, own = _timing(case, incumbent), _timing(case, kernel)
            if usual is None:
                continue
            ratio = Ratio(1, 1, 1) if own is None or own is usual else paired_ratio(own, usual)
            median += case.count * usual.median_us * ratio.median
            low += case.count * usual.median_us * ratio.low
            high += case.count * usual.median_us * ratio.high
        return Ratio(median, low, high)

    timed = [name for name in op.kernels if any(_timing(case, name) for case in cases)]
    best = min((name for name in timed if name not in wrong), key=lambda name: total(name).median)
    before = total(None).median
    is_faster = total(best).high < (1 - LEAST_GAIN) * before
    if defaults != incumbents:
        # A rule's kernel must serve every call here, or the wrong default would take the rest.
        safe = [n for n in timed if n not in wrong and all(_timing(case, n) for case in cases)]
        best = best if is_faster and best in safe else safe[0]
        return best, "the default is wrong", before, total(best).median
    if is_faster:
        return best, "faster than the default", before, total(best).median
    # A rule for the default would shut out a better kernel that only waits for the right shape.
    waiting = any(k.when and not k.prepare and k.name not in timed for k in op.kernels.values())
    kept = None if waiting or len(set(defaults)) > 1 else defaults[0]
    return kept, "the default; none is clearly faster", before, before


def _default(op: AnyOp, case: CaseResult, without: set[str]) -> str:
    """What serves a program that has no profile, and so has prepared nothing."""
    ran = {row.name for row in case.rows if row.role == "kernel" and row.status != "skipped"}
    usable = ran - without
    return next(k.name for k in op.kernels.values() if k.prepare is None and k.name in usable)


def _timing(case: CaseResult, kernel: str | None) -> Timing | None:
    row = None if kernel is None else case.row(kernel)
    return None if row is None else row.timing
