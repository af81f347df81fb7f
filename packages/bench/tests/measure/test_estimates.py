"""What `bench` and `tune` do with estimates, rehearsed on an emulated GPU with a made-up clock."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from opstrata import kernels
from opstrata.bench import benchmark
from opstrata.bench._results import page, tables
from opstrata.bench._results.timing import Timing
from opstrata.bench._timing import measure
from opstrata.bench._timing.interleaved import Times
from opstrata.bench._tune import launch_settings, run, screening
from opstrata.core import load_profile
from opstrata.emulator import emulate
from opstrata.harness import machine
from opstrata.kernels.internal import tables_used
from opstrata.platforms import get_platform

SHAPE = {"tokens": 64, "hidden": 512}


@pytest.fixture
def clock(monkeypatch):
    """An H100 that passes for a real one. A launch takes the time that its settings are given."""
    times, timed = {}, []

    def time_contenders(contenders, arguments, moved, device):
        timed.append([])
        for contender in contenders:
            with contender.context(), tables_used() as used:
                contender.bind(arguments)()
                timed[-1].append(tuple(used[0].row(get_platform())) if used else None)
        timings = [Timing.of([times.get(row, 10.0)] * 20, 1.0) for row in timed[-1]]
        return Times(timings, 3000.0, {})

    for module in (measure, launch_settings):
        monkeypatch.setattr(module, "time_contenders", time_contenders)
    for module in (measure, run):
        monkeypatch.setattr(module, "is_emulated_gpu", lambda device: False)
    hardware = machine.hardware
    monkeypatch.setattr(machine, "hardware", lambda *on: hardware(*on) | {"name": "NVIDIA H100"})
    monkeypatch.setattr(measure, "_compiled", lambda op: op.reference)
    monkeypatch.setattr(screening.Candidate, "objection", lambda self, case: "")
    with emulate("h100") as gpu:
        yield gpu, times, timed


def test_an_estimate_stands_beside_each_time_and_is_never_saved(clock, tmp_path):
    results = benchmark("rms_norm", shapes=[SHAPE], device="cuda")
    (case,) = results.cases
    own, eager = (
        case.estimated_us(row) for row in (case.row("triton"), case.row("eager", "baseline"))
    )
    assert 2 < own < 4 < eager  # One short launch, and several.
    assert f"triton * {own:.2f} us 10.0 us" in " ".join(str(results).split())
    assert "| kernel | estimate | time |" in tables.as_markdown(results)
    assert 'alt="Roofline"' in page.as_html(results)
    results.save(tmp_path / "results.json")
    assert "estimate" not in (tmp_path / "results.json").read_text()
    assert results.load(tmp_path / "results.json") == results


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("time", "wins"), [(8.0, True), (9.8, False)])
def test_tune_times_the_best_estimated_settings_and_saves_a_clear_winner(
    cli, clock, monkeypatch, time, wins
):
    gpu, times, timed = clock
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    x = torch.ones(64, 512, dtype=torch.bfloat16, device="cuda")
    with tables_used() as used:
        kernels.rms_norm(x, x[0])
    untuned, *others = used[0].choices(get_platform())

    def estimated(row):
        with used[0].using(row):
            return gpu.estimate(partial(kernels.rms_norm, x, x[0].clone())).us

    *best, worst = sorted(others, key=estimated)
    winner = next(row for row in best if row.least_tile == 4096)
    times.update({winner: time, worst: 1.0})
    done = cli("tune rms_norm --shape tokens=64 --shape hidden=512 --device cuda")
    assert done.code == 0, done.err
    assert timed[-1] == [untuned, *best]
    saved = json.loads(Path("profile.json").read_text()).get("launch_settings")
    assert saved == ({"norm": winner._asdict()} if wins else None)
    assert ("Launching norm with least_tile=4096" in done.out) == wins
    load_profile("profile.json")
    kernels.rms_norm(x, x[0])
    assert gpu.launches[-1].grid[0] == (8 if wins else 16)
