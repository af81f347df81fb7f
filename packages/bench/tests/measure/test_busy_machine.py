"""Times that were taken while the process had to wait for its cores decide nothing."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opstrata.bench._timing import contention, interleaved
from opstrata.bench._timing.contention import _waits as real_waits


@pytest.fixture
def busy(monkeypatch):
    """Each sample waits for a second."""
    seconds = itertools.count()
    monkeypatch.setattr(contention, "_waits", lambda: {"thread": next(seconds)})


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's counters")
def test_a_neighbour_on_the_same_core_is_noticed(monkeypatch):
    monkeypatch.setattr(contention, "_waits", real_waits)
    cores, spin = os.sched_getaffinity(0), "print(flush=True)\nwhile True: pass"
    os.sched_setaffinity(0, [min(cores)])  # A child inherits it.
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            _, had_cores = contention.watched(lambda: sum(range(20_000_000)))
        finally:
            neighbour.kill()
            os.sched_setaffinity(0, cores)
    assert not had_cores


def test_a_disturbed_sample_is_taken_again(monkeypatch):
    outcomes = itertools.cycle([(1000.0, False), (2.0, True)])
    monkeypatch.setattr(contention, "watched", lambda sample: next(outcomes))
    (samples,), was_busy = interleaved.undisturbed_rounds([float], seconds_each=0.03)
    assert (set(samples), was_busy) == ({2.0}, False)


def test_a_round_that_stays_disturbed_is_left_out_for_all(monkeypatch):
    times = [itertools.chain([1000.0] * 3, itertools.repeat(2.0)), itertools.count(1.0)]

    def watched(sample):
        value = sample()
        return value, value < 1000

    monkeypatch.setattr(contention, "watched", watched)
    (first, second), was_busy = interleaved.undisturbed_rounds([each.__next__ for each in times])
    assert (set(first), second[0], len(first), was_busy) == ({2.0}, 2.0, len(second), False)


def test_bench_gives_no_time_and_no_ratio(cli, busy):
    run = cli("bench softmax --shape tokens=1 --shape vocab=8 --json out.json --csv out.csv")
    assert (run.code, "The machine was busy" in run.out) == (0, True)
    table = run.out.partition("softmax")[2].partition("\n\n")[0].splitlines()[1:]
    assert {line.split()[-1] for line in table if "eager" in line or "compile" in line} == {"busy"}
    assert json.loads(Path("out.json").read_text())["cases"][0]["was_busy"]
    assert ",ok,False,,,,,,,,," in Path("out.csv").read_text()
