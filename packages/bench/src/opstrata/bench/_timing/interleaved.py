"""Wall-clock timing in rounds, so that a change in the machine's speed hits every contender."""

import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from opstrata.bench._results.timing import Timing
from opstrata.bench._timing import contention
from opstrata.harness.errors import UsageError
from opstrata.harness.tensors import copies_of

Arguments = Mapping[str, Any]
# Takes one sample, and returns its microseconds for each call.
Sampler = Callable[[], float]

_BATCH_SECONDS = 0.002
_SECONDS_EACH = 0.15
_MIN_ROUNDS = 9
_MAX_ROUNDS = 60
# Where tensors lie in memory changes a time by several percent, which must show in the spread.
_PLACEMENTS = 3
# On a busy machine: how often a sample is tried, and how often all the rounds are.
_TRIES = 3
_ATTEMPTS = 2


@dataclass(frozen=True)
class Contender:
    """A kernel, a baseline or a peer, ready to be timed.

    `bind(arguments)` gives the call to time, which is made inside `context()`.
    """

    bind: Callable[[Arguments], Callable[[], object]]
    context: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Times:
    """A timing for each contender in order, and remarks by a contender's position.

    If the machine `was_busy`, the timings show that and not the contenders.
    """

    timings: list[Timing]
    copy_gbps: float | None
    control: dict[str, Timing]
    remarks: dict[int, str] = field(default_factory=dict)
    was_busy: bool = False


def time_contenders(
    contenders: list[Contender], arguments: Arguments, moved: int, device: torch.device
) -> Times:
    """The ceiling is a `clone()` of as many bytes, since caches and the allocator set a CPU's."""
    wait = (
        (lambda: None) if device.type == "cpu" else partial(torch.accelerator.synchronize, device)
    )
    placements = [copies_of(arguments) for _ in range(_PLACEMENTS)]
    samplers = [sampler([c.bind(each) for each in placements], c.context, wait) for c in contenders]
    source = torch.ones(max(moved // 8, 1), dtype=torch.int32, device=device)
    # In cache, and enough for every thread, so that it shows a neighbour on any core.
    values = torch.ones(2**17 * torch.get_num_threads(), dtype=torch.bfloat16, device=device)
    arithmetic = partial(torch.sigmoid, values, out=torch.empty_like(values))
    fixed: dict[str, Callable[[], object]]
    fixed = {"copy": source.clone, "arithmetic": arithmetic, "python": _interpret}
    samplers += [sampler([work], nullcontext, wait) for work in fixed.values()]
    samples, was_busy = undisturbed_rounds(samplers, 2 * _SECONDS_EACH)
    timings = [Timing.of(each) for each in samples]
    control = dict(zip(fixed, timings[len(contenders) :], strict=True))
    copy_gbps = 2 * source.nbytes / control["copy"].median_us / 1e3
    return Times(timings[: len(contenders)], copy_gbps, control, was_busy=was_busy)


def sampler(
    calls: Sequence[Callable[[], object]],
    context: Callable[[], AbstractContextManager[object]],
    wait: Callable[[], object] = lambda: None,
) -> Sampler:
    """Each sample is a batch of about 2 ms of the next of `calls`."""
    turns = itertools.cycle(calls)

    def batch(size: int, warm: bool) -> float:
        call = next(turns)
        with context():
            # Entering a context may empty an op's tables, and the last contender emptied caches.
            for _ in range(2 if warm else 0):
                call()
            wait()
            start = time.perf_counter()
            for _ in itertools.repeat(None, size):
                call()
            wait()
            return (time.perf_counter() - start) / size

    # A busy moment makes a call look long, and a short call that is timed alone is timed cold.
    # So the batch follows the quickest call so far.
    quickest = min(batch(1, warm=False) for _ in range(2))

    def sample() -> float:
        nonlocal quickest
        size = max(1, round(_BATCH_SECONDS / max(quickest, 1e-7)))
        seconds = batch(size, warm=quickest < 10 * _BATCH_SECONDS)
        quickest = min(quickest, seconds)
        return seconds * 1e6

    if quickest < 10 * _BATCH_SECONDS:
        quickest = min(batch(1, warm=True) for _ in range(3))
    return sample


def rounds(samplers: Sequence[Sampler], seconds_each: float = _SECONDS_EACH) -> list[list[float]]:
    """Samples from each. The order is shuffled, so that none always follows the same other."""
    samples: list[list[float]] = [[] for _ in samplers]
    order, shuffler = list(range(len(samplers))), random.Random(0)
    deadline = time.perf_counter() + seconds_each * len(samplers)
    with _no_collections():
        for done in range(1, round(_MAX_ROUNDS * seconds_each / _SECONDS_EACH) + 1):
            shuffler.shuffle(order)
            for index in order:
                samples[index].append(samplers[index]())
            if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
    return samples


def undisturbed_rounds(
    samplers: Sequence[Sampler], seconds_each: float = _SECONDS_EACH
) -> tuple[list[list[float]], bool]:
    """Samples from the rounds in which the process had its cores, and False.

    If there are too few of those even at a second attempt, it gives all the samples, and True.
    """
    patient = [_Patient(each) for each in samplers]
    for _ in range(_ATTEMPTS):
        rounds(patient, seconds_each)
        count = len(patient[0].samples)
        clean = [at for at in range(count) if all(each.had_cores[at] for each in patient)]
        if len(clean) >= min(count, _MIN_ROUNDS):
            return [[each.samples[at] for at in clean] for each in patient], False
    return [each.samples for each in patient], True


class _Patient:
    """A sampler that measures again while the machine is busy, and keeps what it has given."""

    def __init__(self, sample: Sampler) -> None:
        self._sample = sample
        self.samples: list[float] = []
        self.had_cores: list[bool] = []

    def __call__(self) -> float:
        for _ in range(_TRIES):
            value, had_cores = contention.watched(self._sample)
            if had_cores:
                break
        self.samples.append(value)
        self.had_cores.append(had_cores)
        return value


def _interpret() -> None:
    sorted(map(str, range(100)))


@contextmanager
def _no_collections() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def require_idle(was_busy: bool) -> None:
    if was_busy:
        raise UsageError("the machine is too busy to time anything; try again when it is idle")
