import json
from pathlib import Path

import pytest


def slow(timing, factor):
    timing.update({k: v * factor for k, v in timing.items() if k.endswith("_us") and v})


@pytest.fixture
def new(samples):
    return json.loads((samples / "results-v1.json").read_text())


@pytest.fixture
def compare(cli, samples, new):
    def run(*options):
        Path("new.json").write_text(json.dumps(new))
        return cli("compare", samples / "results-v1.json", "new.json", *options)

    return run


def row(document, name):
    return next(each for each in document["cases"][0]["rows"] if each["name"] == name)


@pytest.mark.parametrize(
    ("factor", "options", "code"),
    [(1, [], 0), (1.08, [], 0), (1.3, [], 1), (1.3, ["--threshold", "50"], 0), (0.5, [], 0)],
)
def test_only_a_slowdown_beyond_the_threshold_fails(compare, new, factor, options, code):
    slow(row(new, "fast")["timing"], factor)
    run = compare(*options, "--json", "verdict.json")
    assert (run.code, "SLOWER" in run.out, "faster" in run.out) == (code, bool(code), factor < 1)
    assert json.loads(Path("verdict.json").read_text())["ok"] == (not code)


def test_a_slowdown_within_the_spread_is_listed_but_passes(compare, new):
    row(new, "fast")["timing"].update(median_us=13, high_us=17)
    run = compare()
    assert (run.code, "unclear" in run.out) == (0, True)


def test_a_slower_machine_does_not_fail_but_cannot_hide_more(compare, new):
    case = new["cases"][0]
    for timing in (*case["control"].values(), *(r["timing"] for r in case["rows"] if r["timing"])):
        slow(timing, 1.3)
    assert compare().code == 0
    slow(row(new, "fast")["timing"], 1.3)
    assert compare().code == 1


def test_a_slower_baseline_is_not_a_regression(compare, new):
    slow(row(new, "torch.compile")["timing"], 2)
    assert compare().code == 0


def test_a_kernel_that_became_wrong_fails(compare, new):
    row(new, "fast").update(status="wrong", timing=None, note="off by one")
    run = compare()
    assert (run.code, "WRONG" in run.out, "off by one" in run.out) == (1, True, True)


def test_a_call_that_falls_to_a_slower_kernel_fails(compare, new):
    row(new, "fast").update(status="skipped", timing=None, selected=False)
    row(new, "slow").update(selected=True)
    run = compare()
    assert (run.code, "fast -> slow, 3.00x" in run.out, "vanished" in run.out) == (1, True, True)


def test_cases_that_came_or_went_are_listed_and_other_hardware_warns(compare, new):
    new["cases"][0]["label"] = "tokens=2"
    new["hardware"]["name"] = "Another"
    run = compare()
    assert [line.split()[0] for line in run.out.splitlines()[:2]] == ["vanished", "appeared"]
    assert "name was Sample CPU, is Another" in run.err
    assert (run.code, "no timed kernel in common" in run.err) == (1, True)


@pytest.mark.parametrize("value", [0, -1, "fast", None, float("nan")])
def test_a_damaged_time_is_refused(compare, new, value):
    row(new, "fast")["timing"]["median_us"] = value
    run = compare()
    assert (run.code, "new.json is damaged" in run.err) == (2, True)


def test_a_slower_reference_cannot_excuse_its_kernel(compare, new):
    for name in ("fast", "eager", "torch.compile"):
        slow(row(new, name)["timing"], 1.3)
    assert compare().code == 1


def test_a_kernel_that_is_wrong_in_both_runs_fails(cli, new):
    row(new, "fast").update(status="wrong", timing=None, note="it is off by 1")
    Path("both.json").write_text(json.dumps(new))
    run = cli("compare", "both.json", "both.json")
    assert run.code == 1
    assert "WRONG" in run.out
    assert "fast, in both runs: it is off by 1" in run.out


@pytest.mark.parametrize("factor", [0.1, 1, 10])
def test_nothing_is_decided_from_the_times_of_a_busy_machine(compare, new, factor):
    slow(row(new, "fast")["timing"], factor)
    new["cases"][0]["was_busy"] = True
    run = compare()
    assert (run.code, "BUSY" in run.out, "x the time" in run.out) == (1, True, False)
