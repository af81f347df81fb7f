"""GPU timing: replay a CUDA graph, so that no launch is counted, on inputs that are not in L2."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from opstrata.bench._results.timing import Timing
from opstrata.bench._timing.interleaved import Arguments, Contender, Sampler, Times, rounds
from opstrata.emulator import is_emulated
from opstrata.harness.nesting import tensors_in
from opstrata.harness.tensors import copies_of
from opstrata.platforms import get_platform
from opstrata.verify.internal import capturing

_SECONDS_EACH = 0.05


class _Effort(NamedTuple):
    """Limits on the work of timing one case.

    A graph calls each set of inputs once. Where `most_sets` of them still fit in L2, the flush
    before each replay keeps them cold.
    """

    most_sets: int
    most_bytes: int  # For the copy, and for the flush.
    host_calls: int


_FULL = _Effort(most_sets=64, most_bytes=2**30, host_calls=8)
# An emulated GPU takes every step, to show that they work, but its times are thrown away.
_REHEARSAL = _Effort(most_sets=2, most_bytes=2**20, host_calls=1)


def time_contenders(
    contenders: list[Contender], arguments: Arguments, moved: int, device: torch.device
) -> Times:
    """The ceiling is the device's bandwidth in a copy of 1 GiB, counting reads and writes."""
    effort = _REHEARSAL if is_emulated() else _FULL
    with torch.cuda.device(device):
        copy_gbps, cache_bytes = _copy_bandwidth(device, effort.most_bytes), _cache_bytes(device)
        held = max(moved, sum(tensor.nbytes for tensor in tensors_in(arguments)), 1)
        count = min(math.ceil(4 * cache_bytes / held), effort.most_sets)
        sets = [copies_of(arguments) for _ in range(count)]
        # Reading leaves no dirty lines for the timed kernels to write back.
        flush = torch.zeros(
            min(cache_bytes, effort.most_bytes), dtype=torch.float32, device=device
        ).sum
        samplers, hosts, remarks = [], [], {}
        for index, contender in enumerate(contenders):
            calls = [contender.bind(each) for each in sets]
            with contender.context():
                for call in (*calls, calls[0]):  # Compiles whatever is compiled on first use.
                    call()
                hosts.append(_host_us(calls[0], effort.host_calls))
                run = None if _synchronises(calls[0]) else _captured(calls, device)
            if run is None:
                remarks[index] = "cannot be captured in a graph, so its time includes the launches"
                run = _plainly(calls, contender)
            samplers.append(_sampler(run, count, flush))
        samples = rounds(samplers, _SECONDS_EACH)
    timings = [Timing.of(each, host) for each, host in zip(samples, hosts, strict=True)]
    for index, timing in enumerate(timings):
        if moved / timing.median_us / 1e3 > 1.1 * copy_gbps:
            remarks[index] = "above the copy bandwidth; distrust this time, or the byte count"
    return Times(timings, copy_gbps, {}, remarks)


def _cache_bytes(device: torch.device) -> int:
    facts = get_platform(device)
    # AMD reports only L2, and has 256 MiB of cache behind it.
    return 2**28 if facts.is_hip() else facts.l2_bytes or 2**27


@cache
def _copy_bandwidth(device: torch.device, most_bytes: int) -> float:
    size = min(most_bytes, torch.cuda.mem_get_info(device)[0] // 4) // 4
    source = torch.empty(size, device=device).normal_(generator=torch.Generator(device))
    target = torch.empty_like(source)
    # The driver's copy and an element-wise kernel differ by a few percent; the faster one counts.
    ways = [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
    samples = rounds([_sampler(way, 1, way) for way in ways], _SECONDS_EACH)
    return 2 * source.nbytes / min(map(statistics.median, samples)) / 1e3


def _sampler(run: Callable[[], object], calls: int, before: Callable[[], object]) -> Sampler:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        before()  # Also keeps the GPU busy while the host launches what is timed.
        start.record()
        run()
        end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)), 1e-6) * 1e3 / calls

    sample()
    return sample


def _captured(
    calls: Sequence[Callable[[], object]], device: torch.device
) -> Callable[[], Any] | None:
    try:
        with capturing(device) as graph:
            # Kept to the end of the capture, or every call would write the same, cached, memory.
            results = [call() for call in calls]
    except RuntimeError:
        return None
    del results
    return graph.replay


def _plainly(calls: Sequence[Callable[[], object]], contender: Contender) -> Callable[[], None]:
    def run() -> None:
        with contender.context():
            for call in calls:
                call()

    return run


def _host_us(call: Callable[[], object], count: int) -> float:
    """Batches are short, so that a full launch queue never makes the host wait."""
    batches = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        batches.append((time.perf_counter() - start) / count * 1e6)
    return statistics.median(batches)


def _synchronises(call: Callable[[], object]) -> bool:
    """Found out beforehand, which is safer than recovering from a failed capture."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
