"""What only a new process shows: imports, the environment, and installed plugins."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "acme-kernels"
version = "1"
[project.entry-points."opstrata.kernels"]
broken = "acme_kernels.missing"
fast = "acme_kernels:register"
"""

PLUGIN = """
from opstrata.core import Priority, get_op

def register():
    get_op("acme::f").kernel("vendor", priority=Priority.PLUGIN)(lambda x: x + 100)
"""

PROGRAM = """
import warnings, torch
from opstrata.core import op

@op("acme::f")
def f(x: torch.Tensor) -> torch.Tensor:
    return x + 1
"""


@pytest.mark.exhaustive
def test_an_installed_plugin_s_kernel_serves_and_a_broken_one_warns_once(tmp_path, run_python):
    (tmp_path / "plugin" / "acme_kernels").mkdir(parents=True)
    (tmp_path / "plugin" / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "plugin" / "acme_kernels" / "__init__.py").write_text(PLUGIN)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "plugin"], check=True)
    calls = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(f(torch.zeros(1)).item(), f(torch.zeros(1, 1)).item())
print(*[warning.message for warning in caught], sep="\\n")
"""
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    results, warning = run_python(PROGRAM + calls, PYTHONPATH=path).splitlines()
    assert results == "100.0 100.0"
    assert "plugin 'broken' (acme_kernels.missing) failed to load" in warning


def test_defining_and_calling_ops_imports_nothing_heavy(run_python):
    report = """
import sys
f(torch.zeros(1)), f(torch.zeros(1))
heavy = ["triton", "torch._dynamo", "torch._inductor", "opstrata.signatures", "opstrata.kernels"]
print([name for name in heavy if name in sys.modules], torch.cuda.is_initialized())
"""
    assert run_python(PROGRAM + report) == "[] False"


@pytest.mark.exhaustive
def test_the_environment_loads_a_profile_and_inlines(tmp_path, run_python):
    profile = json.loads((Path(__file__).parent / "samples" / "profile-v1.json").read_text())
    profile["hardware"]["name"] = "cpu"
    profile["rules"] = [{**profile["rules"][0], "op": "acme::f"}]
    (tmp_path / "p.json").write_text(json.dumps(profile))
    calls = """
from opstrata.platforms import Platform, use_platform
f.kernel("usual", priority=200)(lambda x: x + 2)
f.kernel("small")(lambda x: x + 3)
compiled = torch.compile(lambda x: f(x), backend="eager", fullgraph=True)
with use_platform(Platform("cpu")):
    print(f(torch.zeros(1)).item(), compiled(torch.zeros(1)).item())
"""
    env = {"OPSTRATA_PROFILE": str(tmp_path / "p.json"), "OPSTRATA_INLINE": "acme::f"}
    assert run_python(PROGRAM + calls, **env) == "3.0 1.0"
