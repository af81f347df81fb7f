"""`python -m opstrata.emulator`: its exit status, its last words and its report."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opstrata.emulator.__main__ import main
from opstrata.emulator._runtime.news import News
from opstrata.emulator._session.options import find_platform
from opstrata.emulator._session.report import ReportFile

pytestmark = pytest.mark.sampled(3)

COMMAND = ("-m", "opstrata.emulator")
SAMPLE = Path(__file__).with_name("report_version_1.json")


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (
            "with contextlib.suppress(Exception): kernels.unsupported()\n"
            "print(sys.argv[1:], kernels.summed(5, True), flush=True); sys.exit(3)",
            3,
            ["['--gpu', 'x'] 5.0\n", "hazard: undefined value", "Unsupported: thread_id"],
        ),
        (
            "with contextlib.suppress(Exception): kernels.unsupported()\nimport sgl_kernel",
            1,
            ["hint: sgl_kernel cannot be imported here", "--preset sglang", "kernels.py:19)"],
        ),
        ("kernels.unsupported()", 77, ["Unsupported: thread_id", 'script.py", line 2']),
    ],
    ids=["own status", "own error", "unsupported"],
)
def test_the_status_is_77_only_if_nothing_else_went_wrong(python, write, code, status, words):
    write("script.py", f"import contextlib, sys, kernels\n{code}")
    found, output = python(*COMMAND, "--gpu", "a100", "script.py", "--gpu", "x")
    assert (found, [each for each in words if each not in output]) == (status, []), output


def test_threads_and_exit_handlers_have_the_gpu_and_what_they_find_counts(tmp_path, python, write):
    write(
        "script.py",
        """
        import atexit, contextlib, os, threading, kernels

        def after_the_main_thread():
            threading.main_thread().join()
            kernels.summed(5, masked=True)

        @atexit.register
        def shut_down():
            with contextlib.suppress(Exception):
                kernels.summed(5)

        threading.Thread(target=after_the_main_thread).start()
        os.chdir("..")
        """,
    )
    status, output = python(*COMMAND, "--report", "report.json", "script.py")
    assert (status, "KernelFault: out of bounds" in output) == (1, True), output
    report, sample = (json.loads(file.read_text()) for file in (tmp_path / "report.json", SAMPLE))
    assert report["launches"] == {"total": 2}
    for name in ("faults", "hazards"):
        assert report[name] == [{**sample[name][0], "file": str(tmp_path / "kernels.py")}]


@pytest.mark.parametrize(
    ("ending", "words"), [("os._exit(0)", ""), ("sys.exit('no model')", "no model\n")]
)
def test_a_swallowed_fault_is_reported_however_the_program_exits(
    tmp_path, python, write, ending, words
):
    write(
        "script.py",
        f"""
        import contextlib, os, pickle, sys, kernels

        with contextlib.suppress(Exception):
            kernels.summed(5)
        pickle.dumps(os._exit)
        {ending}
        """,
    )
    status, output = python(*COMMAND, "--report", "report.json", "script.py")
    assert (status, f"{words}KernelFault: out of bounds" in output) == (1, True), output
    assert "Traceback" not in output
    assert len(json.loads((tmp_path / "report.json").read_text())["faults"]) == 1


@pytest.mark.parametrize("program", [["app/__main__.py"], ["app"], ["-m", "app"]], ids=" ".join)
def test_the_program_is_run_as_python_runs_it(tmp_path, python, write, program):
    (tmp_path / "app").mkdir()
    write(
        "app/__main__.py",
        """
        import atexit, inspect, os, pickle, sys

        class State: ...

        atexit.register(lambda: print(pickle.dumps(State())))
        os.chdir("..")
        print(__file__, __package__, sys.argv, sys.path[0], inspect.getsource(State))
        sys.exit(3)
        """,
    )
    expected = python(*program, "-x")
    assert (expected[0], python(*COMMAND, *program, "-x")) == (3, expected)


def test_the_report_keeps_to_version_1(tmp_path):
    sample = json.loads(SAMPLE.read_text())
    news = News.from_json({**sample, "fatal_gaps": [], "hints": []})
    ReportFile(str(tmp_path / "report.json"), find_platform("h100")).write(news)
    written = json.loads((tmp_path / "report.json").read_text())
    for name in ("hardware", "versions"):
        assert written.pop(name).keys() == sample.pop(name).keys()
    assert written == {**sample, "created": written["created"]}
    assert [file.name for file in tmp_path.iterdir()] == ["report.json"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--report", "nowhere/report.json"], "there is no folder"),
        (["--report", "."], "it is a folder"),
        (["--allow", "race"], "KIND:KERNEL"),
        (["--preset", "vlm"], "did you mean 'vllm'"),
    ],
)
def test_bad_options_are_refused_before_the_program_runs(
    tmp_path, write, monkeypatch, capsys, options, words
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["emulator", *options, "kernels.py"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name
)
def test_a_signal_stops_a_kernel_that_would_run_for_hours_and_is_reported(
    tmp_path, write, request, number
):
    write(
        "script.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def long(x, n):
            total = 0.0
            for i in range(n):
                total = total * 0.5 + i
            tl.store(x + tl.program_id(0), total)

        x = torch.ones(10**5, device="cuda")
        long[(1,)](x, 2)
        print("started", flush=True)
        long[(10**5,)](x, 2**31 - 1)
        """,
    )
    command = [sys.executable, *COMMAND, "--report", "report.json", "script.py"]
    # The tests may be in a background job, which ignores some signals, and a child would too.
    handler = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, handler))
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline() == b"started\n"
            time.sleep(0.5)
            child.send_signal(number)
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert child.returncode == -number
    assert (b"KeyboardInterrupt" in errors) == (number == signal.SIGINT)
    assert "long" in json.loads((tmp_path / "report.json").read_text())["launches"]
