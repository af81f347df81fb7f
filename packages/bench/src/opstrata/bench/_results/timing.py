"""The times of one contender."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """The time of one call, in microseconds. On a GPU it is the device's.

    Attributes:
        median_us: Over the rounds.
        low_us: The lower quartile.
        high_us: The upper quartile.
        min_us: The least.
        samples: How many rounds there were.
        host_us: On a GPU, what the CPU spends to launch a call.
        rounds_us: Each round's time, in order. A file may lack them.
    """

    median_us: float
    low_us: float
    high_us: float
    min_us: float
    samples: int
    host_us: float | None = None
    rounds_us: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        times = self.median_us, self.low_us, self.high_us, self.min_us, *self.rounds_us
        if not all(0 < time < math.inf for time in times):
            raise ValueError(f"a time must be above zero, and {self} has one that is not")

    @classmethod
    def of(cls, times_us: Sequence[float], host_us: float | None = None) -> "Timing":
        """Summarise the times of some rounds.

        Args:
            times_us: Each round's time, in order.
            host_us: On a GPU, what the CPU spends to launch a call.

        Raises:
            ValueError: If there are too few times for quartiles, or one is not above zero.
        """
        low, median, high = statistics.quantiles(times_us, n=4, method="inclusive")
        return cls(median, low, high, min(times_us), len(times_us), host_us, tuple(times_us))

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a share of the median."""
        return (self.high_us - self.low_us) / 2 / self.median_us
