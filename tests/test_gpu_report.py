"""The script for a GPU host, run on the CPU with nothing but the checkout, and on the emulator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opstrata.bench import Results

SCRIPT = Path(__file__).parent.parent / "scripts" / "gpu_report.py"
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(tmp_path, missing, *arguments):
    command = [sys.executable, "-c", BARE, missing, SCRIPT, "out.json", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.exhaustive
def test_it_needs_no_other_package_and_lists_what_the_time_did_not_reach(tmp_path):
    missing = "pytest,typer,rich,huggingface_hub,matplotlib,transformers"
    report = run(tmp_path, missing, "write_kv_cache", "--device=cpu", "--seconds=0.5")
    assert report["tests"] == {"verify opstrata::write_kv_cache": "passed"}
    assert "tokens=4096" in report["not_reached"][0]
    assert Results.load(tmp_path / "out.json").cases == ()


@pytest.mark.exhaustive
def test_on_an_emulated_gpu_it_starts_with_the_catalogue_and_records_no_time(tmp_path):
    options = "write_kv_cache", "--seconds=1000", "--cases=1"
    command = [sys.executable, "-m", "opstrata.emulator", SCRIPT, "out.json", *options]
    chosen = "-k 'captured_graph and write_kv_cache or fails_in_a_cuda_graph'"
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTEST_ADDOPTS": chosen}, check=True)
    tests = json.loads((tmp_path / "out.json").read_text())["tests"]
    assert list(tests.items()) == [
        ("test_a_captured_graph_follows_new_inputs[write_kv_cache-triton]", "passed"),
        ("test_a_kernel_that_reads_a_value_on_the_host_fails_in_a_cuda_graph", "passed"),
    ]
    results = Results.load(tmp_path / "out.json")
    (case,) = results.cases
    assert results.hardware["name"] == "emulated NVIDIA H100"
    assert "emulated GPU" in case.row("triton").note
    assert not any(row.timing for row in case.rows)


@pytest.mark.exhaustive
def test_it_records_the_gpu_tests_and_the_benchmark(tmp_path):
    report = run(tmp_path, "matplotlib", "write_kv_cache", "--device=cpu", "--seconds=90")
    assert len(report["tests"]) >= 12
    assert Results.load(tmp_path / "out.json").cases[0].row("reference").timing is not None
