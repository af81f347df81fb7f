"""The timers, against clocks that the tests control and on an emulated GPU."""

import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from opstrata.bench import benchmark
from opstrata.bench._timing import graphs, interleaved
from opstrata.bench._timing.interleaved import Contender
from opstrata.emulator import emulate, is_emulated
from opstrata.platforms import Platform


def test_a_machine_that_slows_down_slows_every_contender_alike(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(interleaved.time, "perf_counter", lambda: clock.now)

    def work(seconds):
        clock.now += seconds * (1 + 5 * clock.now)

    samplers = [interleaved.sampler([partial(work, s)], nullcontext) for s in (1e-4, 3e-4)]
    short, long = interleaved.rounds(samplers)
    assert short[-1] > 1.5 * short[0]
    assert [b / a for a, b in zip(short, long, strict=True)] == pytest.approx(
        [3] * len(short), 0.05
    )


def test_a_busy_moment_at_the_start_does_not_leave_a_short_call_timed_cold(monkeypatch):
    clock = SimpleNamespace(now=0.0, is_busy=True, is_cold=True)
    monkeypatch.setattr(interleaved.time, "perf_counter", lambda: clock.now)

    def work():
        clock.now += 0.1 if clock.is_busy else 3e-4 if clock.is_cold else 2e-5
        clock.is_cold = False

    sample = interleaved.sampler([work], nullcontext)
    clock.is_busy = False
    for _ in range(2):
        clock.is_cold = True
        microseconds = sample()
    assert microseconds == pytest.approx(20)


@pytest.fixture
def small_gpus(monkeypatch):
    """Two emulated GPUs with 10 kB of L2, and a timer that takes them for real ones."""
    monkeypatch.setattr(graphs, "is_emulated", lambda: False)
    monkeypatch.setattr(graphs, "_copy_bandwidth", lambda device, most_bytes: 1e-6)
    with emulate(Platform("cuda", l2_bytes=10_000), devices=2) as gpu, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this GPU is emulated")
        yield gpu


@triton.jit
def count_visit(x):
    tl.store(x, tl.load(x) + 1)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_the_gpu_timer_replays_a_graph_over_more_than_l2(small_gpus, device):
    inputs, python_calls = [], []

    def call(x):
        python_calls.append(x)
        count_visit[(1,)](x)

    def bind(arguments):
        inputs.append(arguments["x"])
        return partial(call, arguments["x"])

    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # Leaves torch's capture stream on GPU 0.
        pass
    x = torch.zeros(1000, device=device)
    times = graphs.time_contenders([Contender(bind)], {"x": x}, 4000, torch.device(device))
    (timing,) = times.timings
    assert sum(each.nbytes for each in inputs) >= 4 * 10_000
    # The last set is called twice from Python, and the capture runs nothing: the rest are replays.
    assert sum(each is inputs[-1] for each in python_calls) == 2
    assert inputs[-1][0] == 1 + 1 + timing.samples
    assert timing.host_us > 0
    assert "above the copy bandwidth" in times.remarks[0]
    assert not small_gpus.hazards


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()], ids=["item", "device"]
)
def test_a_contender_that_waits_for_the_gpu_is_timed_without_a_graph(small_gpus, wait):
    contender = Contender(lambda arguments: partial(wait, arguments["x"]))
    x = torch.zeros(1000, device="cuda")
    times = graphs.time_contenders([contender], {"x": x}, 0, x.device)
    assert "cannot be captured" in times.remarks[0]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.gpu
def test_on_a_gpu_the_triton_kernel_is_timed_with_its_host_time_apart():
    results = benchmark("rms_norm", shapes=[{"tokens": 64}], device="cuda")
    (case,) = results.cases
    row = case.row("triton")
    assert row.selected
    if is_emulated():
        assert (row.status, row.note) == ("skipped", "ran on an emulated GPU, so has no time")
        assert [each.timing for each in case.rows if each.timing] == []
        assert (case.copy_gbps, results.hardware["name"].split()[0]) == (None, "emulated")
        heading, *lines = str(results).splitlines()[2:]
        assert heading.split()[:3] == ["kernel", "estimate", "time"]
        times = {line.split(" us")[1].split()[0] for line in lines if " us" in line}
        assert times == {"-"}  # Only an estimate is a number.
    else:
        assert (row.status, row.note) == ("ok", "")
        assert row.timing.host_us is not None
