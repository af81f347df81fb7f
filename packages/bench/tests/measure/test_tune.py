import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from opstrata.bench import Results
from opstrata.bench._results.timing import Timing
from opstrata.bench._timing import measure as _measure
from opstrata.bench._timing.interleaved import Times
from opstrata.bench._timing.ranks import Ranks
from opstrata.bench._tune.journal import Journal
from opstrata.bench._tune.screening import Candidate
from opstrata.core import get_op, load_profile
from opstrata.harness import machine

VERDICTS, screen = {}, Candidate.objection


def screen_once(candidate, case):
    key = case.op, case.dtype, candidate.kernel
    if key not in VERDICTS:
        VERDICTS[key] = screen(candidate, case)
    return VERDICTS[key]


@pytest.fixture
def clock(monkeypatch):
    """Replaces the timer: `clock.times(kernel, tokens)` gives the median, +- `clock.spread`."""

    def timed(contenders, arguments, moved, device):
        x, timings = arguments["x"], []
        timed.seen.append(x.numel() // x.shape[-1])
        for contender in contenders:
            with contender.context():
                name = contender.bind(arguments).func.explain(**arguments).selected
            time = timed.times(name, timed.seen[-1])
            low, high = time * (1 - timed.spread), time * (1 + timed.spread)
            timings.append(Timing(time, low, high, low, 9))
        return Times(timings, 1.0, {}, was_busy=timed.seen[-1] == getattr(timed, "busy_at", None))

    timed.seen, timed.spread = [], 0.01
    monkeypatch.setattr(_measure, "time_contenders", timed)
    monkeypatch.setattr(Candidate, "objection", screen_once)
    return timed


def rules(path="profile.json"):
    found = json.loads(Path(path).read_text())["rules"]
    return [(rule["kernel"], rule["min_tokens"], rule["max_tokens"]) for rule in found]


def test_each_range_gets_its_winner_and_the_saving_is_weighted_by_calls(cli, clock, samples):
    clock.times = lambda kernel, tokens: {"usual": 10, "other": 6 * tokens, "reference": 50}[kernel]
    run = cli("tune --workload", samples / "workload-v1.json")
    assert (run.code, rules()) == (0, [("other", 0, 10), ("usual", 11, None)])
    assert "saves 4.00 ms of 10.1 ms (40%)" in run.out  # 1000 calls at 10 - 6, of 1010 at 10.
    assert [path.name for path in Path().iterdir()] == ["profile.json"]

    load_profile("profile.json")
    scale = get_op("measured::scale")
    assert [scale.explain(torch.ones(2, n, 8)).selected for n in (5, 6)] == ["other", "usual"]
    assert (
        "by the profile"
        in cli("explain measured::scale --dtype float32 --profile profile.json").out
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("other", "spread"), [(9.8, 0.001), (8.0, 0.2)])
def test_a_difference_within_the_noise_keeps_the_default(cli, clock, other, spread):
    clock.times, clock.spread = lambda kernel, _: other if kernel == "other" else 10, spread
    assert "saves 0.00 us" in cli("tune measured::scale").out
    assert rules() == [("usual", 0, None)]


def test_a_busy_machine_leaves_the_old_profile_and_only_its_cases_to_do(cli, clock, samples):
    clock.times, clock.busy_at = lambda kernel, _: 1 if kernel == "other" else 10, 1
    Path("profile.json").write_text("the old one")
    run = cli("tune --workload", samples / "workload-v1.json")
    assert (run.code, "too busy to time 1 case" in run.err) == (1, True)
    assert Path("profile.json").read_text() == "the old one"

    clock.seen, clock.busy_at = [], None
    assert cli("tune --workload", samples / "workload-v1.json").code == 0
    assert (clock.seen, rules()) == ([1], [("other", 0, None)])


def test_a_wrong_kernel_never_wins_even_if_it_is_right_on_the_timed_cases(cli, clock):
    clock.times = lambda kernel, _: {"ignores_factor": 1, "reference": 5}.get(kernel, 50)
    run = cli("tune measured::buggy")
    assert (run.code, rules()[0]) == (1, ("reference", 0, None))
    load_profile("profile.json")
    untuned = torch.ones(1, 3, dtype=torch.half)
    assert get_op("measured::buggy")(untuned, 3.0).tolist() == [[3, 3, 3]]
    assert "WRONG measured::buggy ignores_factor" in run.out


@pytest.mark.exhaustive
def test_a_kernel_that_could_not_be_checked_never_wins(cli, clock):
    clock.times = lambda kernel, _: {"partly_emulated": 1, "reference": 5}[kernel]
    run = cli("tune measured::unchecked")
    assert (run.code, rules()[0]) == (0, ("reference", 0, None))
    assert "not checked: wide rows need a CUDA extension" in run.out


@pytest.mark.exhaustive
def test_a_case_in_which_nothing_could_be_timed_is_an_error(cli, clock):
    def times(contenders, *others):
        for contender in contenders:
            with contender.context():
                raise MemoryError("too large")
        return Times([], 1.0, {})

    with mock.patch.object(_measure, "time_contenders", times):
        run = cli("tune measured::scale")
    assert run.code == 2
    assert re.search("no kernel could be timed .*too large", run.err)
    assert not Path("profile.json").exists()


@pytest.mark.exhaustive
def test_an_emulated_gpu_is_refused(tmp_path):
    command = [sys.executable, "-m", "opstrata.emulator", "-m", "opstrata.bench", "tune", "softmax"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, "an emulated GPU has no times" in done.stderr) == (2, True)


def test_an_interrupted_run_resumes_and_leaves_the_old_profile_until_it_ends(
    cli, clock, monkeypatch
):
    clock.times = lambda kernel, tokens: 1 if kernel == "other" else 10
    Path("profile.json").write_text("old")
    line = "tune measured::scale --shape tokens=1,20,300,4000"
    monkeypatch.setenv("ACME_STOP_AT", "300x8")
    assert (cli(line).code, Path("profile.json").read_text()) == (130, "old")
    monkeypatch.delenv("ACME_STOP_AT")
    assert "2 cases were already done" in cli(line).out
    assert (clock.seen, rules()) == ([1, 20, 300, 4000], [("other", 0, None)])


OPS = """
import ctypes
from torch import Tensor
from opstrata.core import op
from opstrata.signatures import set_input_generator, set_standard_shapes
from acme_ops import Inputs

@op("{name}::scale")
def scale(x: Tensor) -> Tensor:
    return x * 2

@scale.kernel("own")
def own(x):
    {line}
    return x + x

scale.kernel("other")(lambda x: 2 * x)
set_input_generator("{name}", "scale", Inputs)
set_standard_shapes("{name}", "scale", [dict(tokens=2, hidden=8)])
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [1, 777], ids=["on a hard input", "on the timed case"])
def test_a_kernel_that_crashes_is_named_and_the_rest_go_on(cli, clock, rows):
    clock.times, name = lambda kernel, _: 1, f"crashes{rows}"
    line = f"x.shape == ({rows}, 8) and ctypes.string_at(0)"
    Path(f"{name}.py").write_text(OPS.format(name=name, line=line))
    run = cli(f"tune {name}::scale --shape tokens=777 --dtype float32 --load {name}.py")
    assert (run.code, rules()[0][0]) == (1, "other")
    assert f"WRONG {name}::scale own" in run.out
    assert "SIGSEGV" in run.out


@pytest.mark.exhaustive
def test_an_edit_to_a_file_that_a_kernel_imports_as_it_runs_starts_again(cli, clock, monkeypatch):
    clock.times = lambda kernel, _: 1
    Path("edited.py").write_text(OPS.format(name="edited", line="import edited_helper"))
    monkeypatch.setenv("ACME_STOP_AT", "300x8")
    for text in ("BLOCK = 1", "BLOCK = 1", "BLOCK = 2"):
        Path("edited_helper.py").write_text(text)
        assert cli("tune edited::scale --shape tokens=1,300 --load edited.py").code == 130
    assert clock.seen == [1, 1]


def test_work_from_other_software_is_not_resumed(cli, clock, monkeypatch):
    clock.times = lambda kernel, tokens: 1
    monkeypatch.setenv("ACME_STOP_AT", "300x8")
    cli("tune measured::scale --shape tokens=1,300")
    journal = Path("profile.json.partial")
    journal.write_text(journal.read_text().replace(torch.__version__, "1.0"))
    cli("tune measured::scale --shape tokens=1")
    assert clock.seen == [1, 1]


def test_a_version_1_journal_opens_and_a_damaged_one_says_what_to_do(cli, samples, monkeypatch):
    text = (samples / "journal-v1.json").read_text()
    Path("profile.json.partial").write_text(text)
    monkeypatch.setattr(machine, "hardware", lambda device: json.loads(text)["hardware"])
    monkeypatch.setattr(machine, "versions", lambda: json.loads(text)["versions"])
    journal = Journal(Path("profile.json"), Ranks(torch.device("cpu")))
    assert [case.label for case in journal.cases.values()] == ["tokens=1 hidden=8"]
    assert list(journal.verdicts.values()) == ["", ""]
    Path("profile.json.partial").write_text("{")
    assert "Delete it to tune from the start" in cli("tune measured::scale").err


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["tune", pytest.param("bench", marks=pytest.mark.exhaustive)])
def test_two_ranks_share_the_cases_and_write_one_file(command, acme, tmp_path, tmp_path_factory):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = f"{command} measured::scale --shape tokens=1,2,3 --device cpu --json out.json".split()
    idle = tmp_path_factory.mktemp("idle") / "idle_machine.py"
    idle.write_text("from opstrata.bench._timing import contention\ncontention._waits = dict\n")
    done = subprocess.run(
        [*torchrun, *loopback, "-m", "opstrata.bench", *options, "--load", acme, "--load", idle],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    cases = Results.load(tmp_path / "out.json").cases
    assert [case.tokens for case in cases] == [1, 2, 3]
    assert all(case.row("usual").timing and case.row("other").timing for case in cases)
    assert [done.stderr.count(f"[{step}]") for step in ("1/2", "2/2", "1/1")] == [1, 1, 1]
    assert done.stdout.count("threads") == 1
    assert len(list(tmp_path.iterdir())) == (2 if command == "tune" else 1)
