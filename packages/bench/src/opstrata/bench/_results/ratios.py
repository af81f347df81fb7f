"""How two timings from the same rounds compare. `tune` and `compare` both decide by this alone."""

import math
import statistics
from dataclasses import dataclass

from opstrata.bench._results.timing import Timing

_RISK = 0.01  # That the true median lies outside an interval.


@dataclass(frozen=True)
class Ratio:
    """A median, and an interval that holds its true value."""

    median: float
    low: float
    high: float

    def __truediv__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.median / other.median, self.low / other.high, self.high / other.low)


def paired_ratio(timing: Timing, other: Timing | None) -> Ratio:
    """`timing` over `other`, round by round, so that a change in the machine's speed cancels.

    With no `other`, it is the time itself. A timing that kept no rounds has only its quartiles.
    """
    has_same_rounds = other is None or len(other.rounds_us) == len(timing.rounds_us)
    if not timing.rounds_us or not has_same_rounds:
        unit = 1.0 if other is None else other.median_us
        return Ratio(timing.median_us / unit, timing.low_us / unit, timing.high_us / unit)
    units = [1.0] * len(timing.rounds_us) if other is None else other.rounds_us
    ratios = sorted(time / unit for time, unit in zip(timing.rounds_us, units, strict=True))
    outside = _outside_interval(len(ratios))
    return Ratio(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def _outside_interval(count: int) -> int:
    """How many of so many sorted values lie beyond each end of the sign test's interval."""
    outside = 0
    while 2 * sum(math.comb(count, n) for n in range(outside + 2)) <= _RISK * 2**count:
        outside += 1
    return outside
