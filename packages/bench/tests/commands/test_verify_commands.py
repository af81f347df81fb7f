"""`opstrata verify`, `opstrata compile` and the pytest plugin, as a user runs them."""

import json
import multiprocessing
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opstrata.bench import capture
from opstrata.harness.command import main
from opstrata.harness.loading import load_modules
from opstrata.kernels import rms_norm
from opstrata.verify import Report, verify

HERE = Path(__file__).parent
UNRULY = ["--load", str(HERE / "unruly.py")]

LAUNCHER = HERE / "launcher.py"
PLAIN = ["--example", "example", "--reference", "twice", "--quick"]


def python(*args, cwd=None):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=600, cwd=cwd, check=False
    )


def opstrata(*args):
    return python("-m", "opstrata.bench", *args)


@pytest.fixture
def run(capsys):
    """In this process, which has threads and so must not fork."""

    def run(*args):
        with pytest.raises(SystemExit) as exit_:
            main([str(arg) for arg in args])
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.mark.exhaustive
def test_a_crash_and_a_hang_each_fail_their_own_case_and_the_printed_command_repeats_one(tmp_path):
    saved = tmp_path / "report.json"
    done = opstrata(
        "verify", *UNRULY, "--kernel", "dies", "--timeout", 3, "--device", "cpu", "--json", saved
    )
    assert done.returncode == 1, done.stderr
    (result,) = json.loads(saved.read_text())["results"]
    failures = {failure["kind"]: failure for failure in result["failures"]}
    assert "tokens=0" in failures["crash"]["case"]
    assert "width=513" in failures["hang"]["case"]
    assert [failure["count"] for failure in failures.values()] == [1, 1]
    assert result["passed"] > 60
    assert failures["crash"]["command"] in done.stdout
    again = opstrata(*shlex.split(failures["crash"]["command"])[1:])
    assert again.returncode == 1
    assert "SIGSEGV" in again.stdout


@pytest.mark.exhaustive
def test_an_interrupted_verify_keeps_its_failures_and_passes_no_kernel_that_it_left(tmp_path):
    kernels = ["--kernel", "is_interrupted", "--kernel", "plain"]
    saved, scripts = tmp_path / "report.json", tmp_path / "scripts"
    outputs = ["--json", saved, "--scripts", scripts]
    # A shell starts a background job with Ctrl-C ignored, and the tests may be in one.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "from opstrata.harness.command import main; main()"
    done = python("-c", program, "verify", *UNRULY, *kernels, "--device", "cpu", *outputs)
    assert done.returncode == 130, done.stdout + done.stderr
    report = Report.load(saved)
    assert [failure.kind for failure in report.failures] == ["wrong dtype"]
    assert report.failures[0].command in done.stdout
    assert len(list(scripts.iterdir())) == 1
    assert report.not_checked == ["unruly::double plain"]
    assert "some cases were NOT CHECKED: the run was stopped" in report.conclusion.splitlines()[0]


@pytest.mark.exhaustive
def test_a_late_error_in_verify_is_exit_2_and_the_cases_before_it_are_no_pass(tmp_path):
    assume = ["--assume", "contiguous", "--assume", f"{LAUNCHER}:raises_if_wide"]
    done = opstrata("verify", f"{LAUNCHER}:scale", *PLAIN, *assume, "--json", tmp_path / "r.json")
    assert (done.returncode, "raises_if_wide raised" in done.stderr) == (2, True)
    (result,) = Report.load(tmp_path / "r.json").results
    assert (result.status, result.passed > 0) == ("not checked", True)


@pytest.mark.exhaustive
def test_an_interrupted_compile_saves_its_builds_and_is_not_ok(run, tmp_path):
    kernels = ["--kernel", "plain", "--kernel", "interrupts_compile"]
    status, out, _ = run("compile", *UNRULY, *kernels, "--json", tmp_path / "built.json")
    assert (status, "stopped before its end" in out) == (130, True)
    saved = json.loads((tmp_path / "built.json").read_text())
    assert (saved["ok"], [build["status"] for build in saved["builds"]]) == (False, ["built"])


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--kernel hopper --target sm_80", 0),
        ("--kernel dies", 1),
        ("--kernel dies --kernel hopper --target sm_80", 1),
        ("--kernel dies --kernel plain", 0),
        ("--kernel plain --dtype float32", 1),
    ],
)
def test_a_compile_that_builds_nothing_fails_unless_the_target_is_excluded(run, options, status):
    code, out, _ = run("compile", *UNRULY, *options.split())
    assert (code, "nothing was built" in out) == (status, status == 1)


@pytest.mark.exhaustive
def test_a_child_that_is_spawned_as_for_a_gpu_finds_its_job_again(run, monkeypatch):
    spawning = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: spawning)
    status, out, _ = run("verify", "double", *UNRULY, "--kernel", "dies", "--case", "tokens=0")
    assert status == 1
    assert "SIGSEGV" in out


def test_an_endless_loop_in_a_triton_kernel_is_a_hang_even_in_this_process():
    load_modules(UNRULY[1:])
    report = verify("unruly::double", "spins", case="tokens=1 width=4", device="cpu")
    assert [failure.kind for failure in report.failures] == ["hang"]


@pytest.mark.exhaustive
def test_a_workloads_own_calls_are_verified(tmp_path):
    x = torch.randn(3, 96)
    with capture() as workload:
        rms_norm(x[:, :32], torch.ones(32))
        rms_norm(x, torch.ones(96), eps=0.5)
    workload.save(tmp_path / "calls.json")
    done = opstrata("verify", "--workload", tmp_path / "calls.json", "--kernel", "triton")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rms_norm triton float32: passed 2 cases" in done.stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("verify rms_nrom", "did you mean 'rms_norm'"),
        ("verify rms_norm --kernel tritn", "did you mean 'triton'"),
        ("verify rms_norm --dtype bfloat", "did you mean 'bfloat16'"),
        ("verify rms_norm --case x:stridd", "did you mean 'strided'"),
        ("verify --case plain", "name that op"),
        ("verify rms_norm --timeout 0", "--timeout"),
        ("verify --workload no-such.json", "cannot read"),
        (f"verify {LAUNCHER}:scale", "--example NAME"),
        (f"verify {LAUNCHER}:scael --example example", "did you mean 'scale'"),
        (f"verify {LAUNCHER}:scale --example example --assume contigous", "'contiguous'"),
        ("verify no-such.py:scale --example example", "there is no file"),
        ("verify rms_norm --example nowhere", "FILE.py:nowhere"),
        (f"verify {LAUNCHER}:scale --example example --json {LAUNCHER}", "overwritten"),
        ("verify rms_norm --scripts no/such/folder", "is no folder"),
        ("compile rms_norm --target sm_91", "did you mean 'sm_90'"),
        ("compile rms_norm --shape hiden=8", "did you mean 'hidden'"),
        ("compile rms_norm --json no/such/folder.json", "no folder"),
    ],
)
def test_a_wrong_call_is_one_line_and_exit_2(run, args, words):
    status, out, error = run(*args.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert words in error


@pytest.mark.parametrize("command", ["verify", "compile"])
def test_two_functions_of_one_name_are_not_taken_for_one(run, tmp_path, command):
    (tmp_path / "namesake.py").write_text("def scale(x):\n    raise ValueError\n")
    functions = [f"{tmp_path / 'namesake.py'}:scale", f"{LAUNCHER}:scale"]
    status, out, error = run(command, *functions, "--example", "example")
    assert (status, out) == (2, "")
    assert "--example belongs to one op or function" in error


def test_compile_reports_figures_and_skips_an_excluded_target(run, tmp_path):
    kernels = ["--kernel", "hopper", "--kernel", "copies"]
    targets = ["--target", "sm_80", "--target", "h100"]
    status, out, _ = run("compile", *UNRULY, *kernels, *targets, "--json", tmp_path / "built.json")
    assert status == 0
    assert "hopper for sm_80: skipped: needs sm_90 or higher" in out
    saved = json.loads((tmp_path / "built.json").read_text())["builds"]
    builds = {(build["kernel"], build["target"]): build for build in saved}
    built = builds["hopper", "sm_90"]
    assert (built["launches"][0]["load_bits"], built["launches"][0]["spill_bytes"]) == (128, 0)
    assert built["traffic"]["moved"] == built["traffic"]["minimum"] == 2 * 4 * 1024 * 2
    assert builds["copies", "sm_80"]["traffic"]["ratio"] == 2
    old = json.loads((HERE / "samples" / "compile-1.json").read_text())["builds"][0]
    for then, now in ((old, built), (old["launches"][0], built["launches"][0])):
        assert then.keys() <= now.keys()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("changes_type", "Loop-carried variable values"),
        pytest.param("too_much_shared", "over the limit of 65536", marks=pytest.mark.exhaustive),
    ],
)
def test_compile_fails_on_what_the_gpu_would_refuse(run, kernel, words):
    status, out, _ = run("compile", *UNRULY, "--kernel", kernel, "--target", "gfx942")
    assert status == 1
    assert words in out


@pytest.mark.exhaustive
def test_a_plain_function_is_verified_and_its_command_and_its_script_repeat_a_failure(tmp_path):
    done = opstrata("verify", f"{LAUNCHER}:scale", *PLAIN, "--scripts", tmp_path)
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith(
        "scale: right on contiguous inputs; assumes stride(-1) == 1 for x"
    )
    assert "scale float32: case 1 of " in done.stderr
    command = done.stdout.split("again: ")[1].splitlines()[0]
    (script,) = tmp_path.iterdir()
    for again in (opstrata(*shlex.split(command)[1:]), python(script)):
        assert again.returncode == 1
        assert "FAILED 1 of 1 case" in again.stdout


@pytest.mark.exhaustive
def test_assume_accepts_a_stride_and_takes_a_condition_while_strict_fails_on_a_hazard():
    assume = ["--assume", "unit_stride:x", "--assume", f"{LAUNCHER}:is_narrow"]
    done = opstrata("verify", f"{LAUNCHER}:scale", *PLAIN, *assume, "--strict")
    assert done.returncode == 1
    assert done.stdout.startswith("scale: FAILS: wrong device at ")
    assert "allowed to assume stride(-1) == 1 for x, and is_narrow()" in done.stdout


@pytest.mark.exhaustive
def test_a_slow_compile_is_no_hang():
    done = opstrata("verify", f"{LAUNCHER}:scale_compiling_slowly", *PLAIN, "--timeout", 1.5)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("scale", 0, "float32 x_dim0=4 x_dim1=128  scale_kernel"),
        ("scale_by_metadata", 1, "ValueError: attn_metadata is missing"),
        ("scale_after_reading", 1, "skipped: it needs real tensors"),
    ],
)
def test_compile_takes_a_plain_function_and_judges_no_error_by_its_words(run, name, status, words):
    shape = ["--shape", "x_dim1=128"] if name == "scale" else []
    code, out, error = run("compile", f"{LAUNCHER}:{name}", "--example", "example", *shape)
    assert (code, error) == (status, "")
    assert words in out


@pytest.mark.exhaustive
def test_the_plugin_makes_one_test_for_each_kernel_and_dtype(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        f"""
import sys
from opstrata.verify.pytest_plugin import kernel_tests
assert "torch" not in sys.modules
sys.path.append({str(HERE)!r})
from unruly import double

double.kernel("triples")(lambda x: x * 3)
double.kernel("absent", when=lambda x: False)(lambda x: x)
test_double = kernel_tests(double)

from launcher import example, scale, twice
options = dict(example=example(), reference=twice, assume="unit_stride", quick=True)
test_scale = kernel_tests(scale, **options)
"""
    )
    chosen = "test_scale or plain or triples-float32 or absent-bfloat16"
    done = python("-m", "pytest", "-v", "-k", chosen, "-p", "no:cacheprovider", cwd=tmp_path)
    for outcome in ("plain-float16] PASSED", "triples-float32] FAILED", "absent-bfloat16] SKIPPED"):
        assert outcome in done.stdout
    assert "test_scale[function-float32] PASSED" in done.stdout
    assert "plain-float32" not in done.stdout
    assert "again: opstrata verify unruly::double --kernel triples" in done.stdout


@pytest.mark.exhaustive
def test_the_walk_through_finds_the_stride_bug_and_passes_the_fix():
    done = python(HERE.parents[3] / "examples" / "stride_bug.py")
    broken, fixed = done.stdout.split("Kernels: 1 failed")
    assert broken.startswith("assumes: right on contiguous inputs; assumes contiguous x\n")
    assert "x:" in broken.split("case: ")[1].splitlines()[0]
    assert "Kernels: 1 passed" in fixed
