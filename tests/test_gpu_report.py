"""The script for a GPU host, run on the CPU with nothing but the checkout and torch."""

import json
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


def test_it_needs_no_other_package_and_lists_what_the_time_did_not_reach(tmp_path):
    missing = "pytest,typer,rich,huggingface_hub,matplotlib,transformers"
    report = run(tmp_path, missing, "write_kv_cache", "--device=cpu", "--seconds=0.5")
    assert report["tests"] == {"verify opstrata::write_kv_cache": "passed"}
    assert "tokens=4096" in report["not_reached"][0]
    assert Results.load(tmp_path / "out.json").cases == ()


@pytest.mark.exhaustive
def test_it_records_the_gpu_tests_and_the_benchmark(tmp_path):
    report = run(tmp_path, "matplotlib", "write_kv_cache", "--device=cpu", "--seconds=90")
    assert len(report["tests"]) >= 12
    assert Results.load(tmp_path / "out.json").cases[0].row("reference").timing is not None
