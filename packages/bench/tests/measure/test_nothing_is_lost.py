"""The command keeps finished work and others' files, and never passes on nothing."""

import json
import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from opstrata.bench import Results
from opstrata.core import get_op
from opstrata.harness.calls.shape_files import from_file
from opstrata.harness.writing import write_text


def test_an_interrupted_bench_prints_and_saves_its_finished_cases(cli, monkeypatch):
    monkeypatch.setenv("ACME_STOP_AT", "3x8")
    run = cli("bench measured::scale --shape tokens=1,2,3,4 --json out.json --csv out.csv")
    assert (run.code, "stopped after 2 of its 4 cases" in run.out) == (130, True)
    assert [case.tokens for case in Results.load("out.json").cases] == [1, 2]
    assert "tokens=2" in Path("out.csv").read_text()


def test_a_kernel_that_raises_while_it_is_timed_is_wrong_and_the_others_are_timed(cli):
    calls = []

    def flaky(x, factor):
        calls.append(x)
        return x * factor if len(calls) < 4 else 1 / 0

    get_op("measured::buggy").kernel("flaky", when=lambda x, factor: len(x) == 7)(flaky)
    line = "bench measured::buggy --kernel flaky --kernel reference --shape tokens=7 --json o.json"
    assert cli(line).code == 1
    (case,) = Results.load("o.json").cases
    assert "while it was timed, it raised ZeroDivisionError" in case.row("flaky").note
    assert case.row("reference").timing


@pytest.mark.parametrize("mode", ["a", "w"])
def test_stdout_is_written_through_even_if_it_is_a_file(tmp_path, mode):
    script = "from opstrata.harness.writing import write_text\n"
    script += "print(1); write_text('/dev/stdout', '2'); print(3)"
    with (tmp_path / "log").open(mode) as log:
        print("earlier", file=log, flush=True)
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
        print("later", file=log)
    assert (tmp_path / "log").read_text() == "earlier\n1\n23\nlater\n"


def test_a_pipe_is_written_through_and_a_file_keeps_its_mode(tmp_path):
    pipe, private, read = tmp_path / "pipe", tmp_path / "private", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()))
    reader.start()
    write_text(pipe, "text")
    reader.join()
    private.touch(0o600)
    write_text(private, "text")
    assert (read, pipe.is_fifo(), stat.S_IMODE(private.stat().st_mode)) == (["text"], True, 0o600)


@pytest.mark.parametrize("path", ["/dev/full", "/proc/out.json", "n" * 300, "loop"])
def test_a_bad_destination_is_one_line_before_anything_runs(cli, path):
    Path("loop").symlink_to("loop")
    run = cli("bench measured::scale --json", path)
    assert (run.code, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert "cannot write" in run.err


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import json\ndef read(): json.loads('')\nread()", "broken.py:2)"),
        ("import sys\nsys.exit(0)", "it exits the program"),
        ("x = 1\ny = (", "line 2"),
    ],
)
def test_a_loaded_file_that_raises_or_exits_is_an_error_with_its_line(cli, source, words):
    Path("broken.py").write_text(source)
    run = cli("verify --load broken.py")
    assert (run.code, words in run.err) == (2, True)


def test_compare_fails_if_it_compared_nothing(cli, samples):
    old = samples / "results-v1.json"
    Path("new.json").write_text(json.dumps({**json.loads(old.read_text()), "cases": []}))
    assert cli("compare", old, "new.json").code == 1


def test_too_many_rows_are_refused_before_any_is_read(tmp_path):
    (tmp_path / "s.csv").write_text("tokens\nbad\n" + "1\n" * 60000)
    with pytest.raises(ValueError, match="the limit is 4096"):
        from_file(tmp_path / "s.csv", {"tokens": 1}, print)


def test_version_and_a_small_cache(cli, monkeypatch):
    assert cli("--version").out.startswith("opstrata ")
    monkeypatch.setattr("opstrata.harness.machine.hardware", lambda device: {"l2_bytes": 2**19})
    assert "512 KiB" in cli("info").out
