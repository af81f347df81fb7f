"""The interval by which `tune` and `compare` decide."""

import random

import pytest

from opstrata.bench._results.ratios import paired_ratio
from opstrata.bench._results.timing import Timing


def rounds_on_a_noisy_machine(count, factor, generator):
    speeds = [generator.choice([1, 1, 2.5]) for _ in range(count)]
    return [
        Timing.of([time * speed * generator.lognormvariate(0, 0.1) for speed in speeds])
        for time in (10 * factor, 10)
    ]


@pytest.mark.parametrize("count", [9, 30, 120])
def test_the_interval_holds_the_true_ratio_99_times_in_100(count):
    generator = random.Random(0)
    ratios = [paired_ratio(*rounds_on_a_noisy_machine(count, 1.3, generator)) for _ in range(1000)]
    assert 1 <= sum(not each.low <= 1.3 <= each.high for each in ratios) <= 15


def test_a_change_in_the_machines_speed_cancels():
    ratio = paired_ratio(*rounds_on_a_noisy_machine(120, 1.3, random.Random(0)))
    assert 1.2 < ratio.low < ratio.median < ratio.high < 1.4
