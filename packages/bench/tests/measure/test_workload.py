import json
import math
from pathlib import Path

import pytest
import torch

from opstrata.bench import Results, Workload, capture
from opstrata.core import op, register_custom_op, registered_ops
from opstrata.harness.calls import workload as _workload
from opstrata.harness.calls.case import from_workload
from opstrata.harness.lookup import find_op, generator_for, shapes_for
from opstrata.kernels import rms_norm


@op("captured::everything")
def everything(
    xs: list[torch.Tensor], bias: torch.Tensor | None, limit: float, dtype: torch.dtype, mode: str
) -> torch.Tensor:
    return xs[0].to(dtype)


def test_it_records_shapes_strides_options_and_counts_but_no_contents(tmp_path):
    x, weight = torch.full((3, 16), 31337.0)[:, :8], torch.ones(8)
    rms_norm(x, weight)
    with capture() as workload:
        for _ in range(3):
            rms_norm(x, weight, eps=0.5)
        torch.compile(lambda x: rms_norm(x, weight), backend="aot_eager")(x[:1].clone())
    rms_norm(x, weight)
    workload.save(tmp_path / "w.json")
    text = (tmp_path / "w.json").read_text()
    first, second = json.loads(text)["calls"]
    assert (first["count"], first["arguments"]["eps"], second["count"]) == (3, 0.5, 1)
    assert first["arguments"]["x"] == {"dtype": "float32", "shape": [3, 8], "strides": [16, 1]}
    assert "31337" not in text


def test_every_kind_of_argument_survives_a_file(tmp_path):
    xs = [torch.ones(2, 3).T, torch.ones(1, dtype=torch.int32).expand(4), torch.ones(0).bool()]
    with capture() as workload:
        everything(xs, None, -math.inf, torch.half, "a")
    workload.save(tmp_path / "w.json")
    assert "Infinity" not in (tmp_path / "w.json").read_text()
    (call,) = Workload.load(tmp_path / "w.json").calls
    made = call.arguments("cpu")
    assert list(made.values())[1:] == [None, -math.inf, torch.half, "a"]
    facts = [[(x.dtype, x.shape, x.stride()) for x in each] for each in (made["xs"], xs)]
    assert facts[0] == facts[1]


def test_an_op_with_no_reference_is_not_recorded():
    @register_custom_op(op_name="captured::opaque", out_shape=0)
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    with capture() as workload:
        opaque(torch.ones(1))
    assert workload.calls == []


@pytest.mark.parametrize("calls", [8000, pytest.param(10**6, marks=pytest.mark.exhaustive)])
def test_memory_is_bounded_and_every_call_is_still_counted(calls):
    @op(f"captured::idle{calls}", mutates_args=["x"])
    def idle(x: torch.Tensor, step: float) -> None: ...

    x = torch.empty(1, 4)
    with capture() as workload:
        for number in range(calls):
            idle(x.expand(number, 4), number / 7)
    assert len(workload.calls) <= _workload.MAX_CALLS + 20
    assert (sum(call.count for call in workload.calls), workload.unrecorded) == (calls, 0)
    cases = from_workload(workload, None)
    assert (len(cases) <= 24, sum(case.count for case in cases)) == (True, calls)


def test_calls_that_fit_nowhere_are_counted_as_such(monkeypatch):
    monkeypatch.setattr(_workload, "MAX_CALLS", 2)
    with capture() as workload:
        for number in range(9):
            everything([torch.ones(1)], None, 1.0, torch.half, str(number))
    assert (len(workload.calls), workload.unrecorded) == (4, 5)


@pytest.mark.parametrize(
    "name", [o.name for o in registered_ops() if o.name.startswith("opstrata::")]
)
def test_each_catalogue_op_replays_with_valid_inputs(name):
    each = find_op(name)
    arguments = generator_for(each, torch.bfloat16, "cpu").generate(**shapes_for(each)[0])
    with capture() as workload:
        each(**arguments)
    made = workload.calls[0].arguments("cpu")
    results = each(**made)
    for result in results if isinstance(results, tuple) else [made.get("key_cache", results)]:
        assert result.float().isfinite().all()
        assert result.float().count_nonzero() > 0


def test_bench_takes_a_version_1_workload(cli, samples):
    workload = Workload.load(samples / "workload-v1.json")
    assert (workload.merged, workload.unrecorded) == (2, 1)
    assert (
        cli("bench --json out.json --html out.html --workload", samples / "workload-v1.json").code
        == 0
    )
    cases = Results.load("out.json").cases
    assert [(case.tokens, case.count) for case in cases] == [(1, 1000), (100, 10)]
    assert cases[1].label == "x=[2,50,8]/1200,24,1 factor=3.0"
    assert "x=[T,8] factor=3.0</h2>" in Path("out.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2"),
        ("opstrata.workload", "opstrata.results", "not an opstrata workload"),
        ('"count": 1000', '"count": -1', "a count cannot be -1"),
        ('"float32"', '"load"', "'load' is not a dtype"),
        ("[8, 8, 1]", "[8]", "not a shape and its strides"),
        ('"factor"', '"gain"', "capture it again"),
        ("3.0", '"three"', "measured::scale"),
        ("measured::scale", "os::system", "import that op with --load"),
        ("[1200, 24, 1]", "[1200000000000000, 24, 1]", "GiB"),
        ("]\n}", "", "damaged"),
    ],
)
def test_a_damaged_workload_gets_one_line(cli, samples, old, new, message):
    Path("w.json").write_text((samples / "workload-v1.json").read_text().replace(old, new))
    run = cli("bench --workload w.json")
    assert (run.code, message in run.err.splitlines()[-1]) == (2, True), run.err
