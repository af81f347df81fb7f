"""The timers, against clocks that the tests control."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from opstrata.bench import benchmark
from opstrata.bench._timing import Contender, graphs, interleaved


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


class PretendGpu:
    """A launch takes 1 ms, and a kernel 7 us. Replaying a graph launches nothing."""

    def __init__(self):
        self.ms, self.graph, self.replayed = 0.0, None, []

    def kernel(self, x):
        if self.graph is None:
            self.ms += 1.007
        else:
            self.graph.append(x.data_ptr())

    def new_graph(self):
        def replay():
            self.ms += 0.007 * len(graph.calls)
            self.replayed = graph.calls

        graph = SimpleNamespace(calls=[], replay=replay)
        return graph

    @contextmanager
    def capture(self, graph):
        self.graph = graph.calls
        yield
        self.graph = None

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "ms", self.ms)
        event.elapsed_time = lambda end: end.ms - event.ms
        return event


def test_the_gpu_timer_counts_no_launch_and_cycles_through_more_than_l2(monkeypatch):
    gpu = PretendGpu()
    for name, value in {
        "CUDAGraph": gpu.new_graph,
        "graph": gpu.capture,
        "Event": gpu.event,
        "device": nullcontext,
        "synchronize": lambda: None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(graphs, "_cache_bytes", lambda device: 10_000)
    monkeypatch.setattr(graphs, "_copy_bandwidth", lambda device: 0.1)
    contender = Contender(lambda arguments: partial(gpu.kernel, arguments["x"]))
    times = graphs.time_contenders([contender], {"x": torch.ones(1000)}, 4000, torch.device("cpu"))
    assert times.timings[0].median_us == pytest.approx(7)
    assert times.timings[0].host_us > 0
    assert len(set(gpu.replayed)) * 4000 >= 4 * 10_000
    assert "above the copy bandwidth" in times.remarks[0]


@pytest.mark.gpu
def test_on_a_gpu_the_triton_kernel_is_timed_with_its_host_time_apart():
    (case,) = benchmark("rms_norm", shapes=[{"tokens": 512}], device="cuda").cases
    row = case.row("triton")
    assert (row.status, row.selected, row.note) == ("ok", True, "")
    assert row.timing.host_us is not None


def test_rounds_that_a_neighbour_slowed_are_outwaited_and_dropped(monkeypatch):
    monkeypatch.setattr(interleaved, "_fastest", [1.0])
    rounds = [0]

    def control():
        rounds[0] += 1
        return 2.0 if rounds[0] < 150 else 1.0

    kernel, _ = interleaved._undisturbed([lambda: 20.0 if rounds[0] < 150 else 10.0, control])
    assert (set(kernel), len(kernel), rounds[0]) == ({10.0}, 20, 180)
