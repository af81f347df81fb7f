import csv
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

from opstrata.bench import Results, benchmark
from opstrata.core import op
from opstrata.signatures import InputGenerator, set_input_generator, set_standard_shapes

ODD = "=<b>[red]$x$\\x1b[2J|"


def rows_of(path):
    return [{row.name: row for row in case.rows} for case in Results.load(path).cases]


def test_it_times_kernels_beside_baselines_and_lists_those_that_cannot_run(cli):
    run = cli("bench measured::scale --dtype fp32 --peers --json out.json")
    assert (run.code, "[2/2] measured::scale float32 tokens=16" in run.err) == (0, True)
    results = Results.load("out.json")
    assert [(case.tokens, case.bytes) for case in results.cases] == [(1, 64), (16, 1024)]
    assert (results.versions["torch"], results.hardware["kind"]) == (torch.__version__, "cpu")
    for rows in rows_of("out.json"):
        timed = [name for name, row in rows.items() if row.timing]
        assert timed == ["usual", "other", "eager", "torch.compile", "torch.mul", "rival"]
        assert [name for name, row in rows.items() if row.selected] == ["usual"]
    assert "needs cuda" in next(line for line in run.out.splitlines() if "gpu" in line)
    assert str(results) == run.out.strip()


def test_a_wrong_kernel_gets_no_time_and_fails_the_run(cli):
    run = cli("bench measured::buggy --shape tokens=4 --json out.json")
    (rows,) = rows_of("out.json")
    assert (run.code, run.out.count("WRONG")) == (1, 2)
    assert [(rows[n].status, rows[n].timing) for n in ("off", "raises")] == [("wrong", None)] * 2
    assert "division by zero" in rows["raises"].note


@pytest.fixture
def fresh(request):
    class Inputs(InputGenerator):
        def generate(self, tokens):
            return {"x": self.randn(tokens)}

    @op(f"fresh::{request.node.originalname}")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    set_input_generator(*double.name.split("::"), Inputs)
    set_standard_shapes(*double.name.split("::"), [{"tokens": 4}])
    return double


def test_a_kernel_that_goes_wrong_while_it_is_timed_is_caught(fresh):
    calls = []
    fresh.kernel("tires")(lambda x: calls.append(1) or x * (2 if len(calls) < 10 else 3))
    results = benchmark(fresh, dtype="float32", device="cpu")
    row, compiled = results.cases[0].row("tires"), results.cases[0].row("torch.compile", "baseline")
    assert (results.ok, row.timing, "after it was timed" in row.note) == (False, None, True)
    assert compiled.timing.samples >= 9


INTERPRETED = """
import torch, triton, triton.language as tl
from acme_ops import scale

@triton.jit
def body(x, out, factor, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(out + at, tl.load(x + at) * factor)

@scale.kernel("anywhere")
def launch(x, factor):
    out = torch.empty_like(x)
    body[(1,)](x, out, factor, x.numel())
    return out
"""


@pytest.mark.exhaustive
def test_an_interpreted_kernel_is_never_timed_and_no_compiler_is_explained(tmp_path, acme):
    pytest.importorskip("triton")
    (tmp_path / "mine.py").write_text(INTERPRETED)
    options = "--shape tokens=1 --shape hidden=8 --dtype float32 --device cpu --json out.json"
    command = ["bench", "scale", "rms_norm", "--load", acme, "--load", "mine.py", *options.split()]
    env = {"TRITON_INTERPRET": "1", "CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    module = [sys.executable, "-m", "opstrata.bench"]
    subprocess.run([*module, *command], cwd=tmp_path, env={**os.environ, **env}, check=True)
    scale, norm = rows_of(tmp_path / "out.json")
    assert (scale["anywhere"].timing, "interpreter" in scale["anywhere"].note) == (None, True)
    assert (norm["reference"].selected, norm["reference"].status) == (True, "ok")
    assert all("no C++ compiler" in norm[name].note for name in ("inductor", "torch.compile"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench rms_nrom", "did you mean 'rms_norm'"),
        ("explain rms_nrom", "did you mean 'rms_norm'"),
        ("explain rms_norm --platform h10", "did you mean 'h100'"),
        ("explain rms_norm --profile absent.json", "absent.json"),
        ("bench rms_norm --dtype bflaot16", "did you mean 'bfloat16'"),
        ("bench rms_norm --kernel tritn", "did you mean 'triton'"),
        ("bench rms_norm --shape hiden=8", "did you mean 'hidden'"),
        ("bench rms_norm --shape tokens=-1", "'-1' is not a whole number"),
        ("bench rms_norm --shape tokens=1,hidden=8", "one key in each --shape"),
        ("bench rope --shape rotary=7", "even rotary"),
        ("bench rms_norm --shape tokens=100000000", "GiB to check and time (1,525.9 GiB of"),
        ("bench rms_norm --shape tokens=1e18", "memory"),
        ("bench rms_norm --shape tokens=1e30", "memory"),
        ("bench rms_norm --model ./absent/config.json", "no file or folder"),
        ("bench rms_norm --device cuda:99", "no device 'cuda:99'"),
        ("bench rms_norm --json absent/out.json", "no folder absent"),
        ("bench rms_norm --json a --csv a", "named twice"),
        ("tune rms_norm --model . -o config.json", "would be overwritten"),
        ("bench --load mine --json mine.py", "would be overwritten"),
        ("bench rms_norm --shape hidden=4,096", "commas separate values"),
        ("bench rms_norm --model ~nobody-at-all/x", "cannot read the model"),
        ("bench rms_norm --dispatch", "takes only --json"),
        ("bench --load absent.py", "no file absent.py"),
        ("bench --workload absent.json", "cannot read absent.json"),
        ("compare absent.json absent.json", "cannot read absent.json"),
    ],
)
def test_a_wrong_call_gets_one_line_and_exit_2(cli, line, message):
    run = cli(line)
    assert (run.code, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert message in run.err


def test_a_pretended_platform_is_never_timed(cli):
    from opstrata.platforms import use_platform

    with use_platform("h100"):
        assert "OPSTRATA_PLATFORM" in cli("bench measured::scale").err


def test_info_list_and_explain(cli):
    assert torch.__version__ in cli("info --json info.json").out
    assert json.loads(Path("info.json").read_text())["hardware"]["kind"] == "cpu"
    assert cli("list measured::scale").out.split()[-7:] == [
        *("measured::scale", "gpu", "usual", "other", "reference", "tokens", "hidden")
    ]
    assert "on NVIDIA H100: triton" in cli("explain rms_norm --platform h100").out
    assert "fp8" in cli("explain scaled_mm --platform a100").out
    assert cli("explain measured::scale --json why.json").code == 0
    (answer,) = json.loads(Path("why.json").read_text())["explanations"]
    assert (answer["selected"], "cuda" in answer["reasons"]["gpu"]) == ("usual", True)


def test_dispatch_reports_every_route_against_the_baseline(cli):
    assert cli("bench --dispatch --json cost.json").code == 0
    costs, launches = map(json.loads(Path("cost.json").read_text()).get, ("costs", "launches"))
    assert {each["op"]: each["launches"] for each in launches}["paged_attention"] == 2
    assert len({(c["route"], c["form"], c["mode"]) for c in costs}) == len(costs) == 36
    assert {c["ratio"] for c in costs if c["route"].startswith("Library")} == {1}


def test_names_stay_text_in_every_form(cli):
    run = cli("bench measured::buggy --html o.html --csv o.csv --markdown o.md")
    assert ODD in run.out
    assert "\x1b" not in run.out
    with Path("o.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert float(next(row for row in rows if row["name"] == f"'{ODD}")["median_us"]) > 0
    assert r"=\<b\>\[red\]\$x\$\\x1b\[2J\|" in Path("o.md").read_text()

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("o.html").read_text())
    assert ODD in texts
    assert {"b", "script", "link"}.isdisjoint(tag for tag, _ in tags)
    assert [a["src"][:18] for _, a in tags if "src" in a] == ["data:image/svg+xml"]


def test_version_1_results_open_whole(samples):
    results = Results.load(samples / "results-v1.json")
    case = results.cases[0]
    row = case.row("fast")
    assert (case.gbps(row), case.share_of_copy(row), case.speedup(row, "eager")) == (2, 0.5, 4)
    assert "fast * 10.0 us 5% 2.00 50% 4.00x 2.00x" in " ".join(str(results).split())


def test_saving_results_again_loses_nothing(samples, tmp_path):
    Results.load(samples / "results-v1.json").save(tmp_path / "again.json")
    before, after = (
        json.loads(path.read_text())
        for path in (samples / "results-v1.json", tmp_path / "again.json")
    )
    assert {**after, "created": before["created"]} == before


def test_help_does_not_import_torch():
    source = (
        "import sys, opstrata.harness.command as c; c.build_app(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0


def test_a_wrong_setting_in_the_environment_gets_one_line(cli, monkeypatch):
    monkeypatch.setenv("OPSTRATA_KERNELS", "measured::scale=usal")
    run = cli("bench measured::scale")
    assert (run.code, "Did you mean 'usual'" in run.err.splitlines()[-1]) == (2, True)


def test_explain_names_the_ops_that_a_model_cannot_size(cli):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 99}
    Path("config.json").write_text(json.dumps(sizes))
    run = cli("explain --model config.json")
    assert "which fused_moe needs" in run.out
    assert "rms_norm bfloat16" in run.out
