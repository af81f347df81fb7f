import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from opstrata.emulator import KernelFault, emulate

# Triton 3.9 warns unless this is said, and fusing is what every supported release does by default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def total(x, out, n, MASKED: tl.constexpr):
    at = tl.arange(0, 8)
    tl.store(out, tl.sum(tl.load(x + at, at < n) if MASKED else tl.load(x + at)))

def summed(n, masked=False):
    out = torch.empty(1, device="cuda")
    total[(1,)](torch.ones(n, device="cuda"), out, n, masked)
    return out.item()

@triton.jit
def thread_id(out):
    tl.store(out, tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1))

def unsupported():
    thread_id[(1,)](torch.ones(1, device="cuda"))
"""


@pytest.fixture
def gpu():
    """An H100 for the length of the test, with random numbers that are the same on each run."""
    with emulate("h100", devices=2) as emulated:
        torch.manual_seed(0)
        yield emulated


@pytest.fixture
def fault_of(gpu):
    """Makes a call that must fault, and gives the fault."""

    def call(function, *args, **kwargs):
        with pytest.raises(KernelFault) as caught:
            function(*args, **kwargs)
        gpu.faults.clear()
        return caught.value

    return call


@pytest.fixture
def write(tmp_path):
    """Writes a file beside kernels.py, which holds KERNELS."""
    (tmp_path / "kernels.py").write_text(KERNELS)
    return lambda name, text: (tmp_path / name).write_text(textwrap.dedent(text))


@pytest.fixture
def kernels(tmp_path, write, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    # transformers may have imported the library of that name, which comes back afterwards.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    yield __import__("kernels")
    del sys.modules["kernels"]


@pytest.fixture
def python(tmp_path):
    """Runs Python beside those files, and gives its status and its output."""

    def run(*arguments, **variables):
        command, env = [sys.executable, *arguments], {**os.environ, **variables}
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        return done.returncode, done.stdout + done.stderr

    return run


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "ranks(size, statuses, backend, gpu, allow): the test runs on each rank of a default "
        "group, and takes only `rank`",
    )


@pytest.fixture(scope="session")
def rank_server():
    command = [sys.executable, str(Path(__file__).with_name("rank_server.py"))]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as server:
        yield server


@pytest.fixture
def rank(rank_server, tmp_path):
    """In a test that is marked `ranks`, the number of the one on which it runs."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    (size,), options = marker.args, dict(marker.kwargs)
    expected = options.pop("statuses", [0] * size)
    server, folder = pyfuncitem.funcargs["rank_server"], pyfuncitem.funcargs["tmp_path"]
    request = [str(pyfuncitem.path), pyfuncitem.name, size, str(folder), options]
    print(json.dumps(request), file=server.stdin, flush=True)
    statuses = json.loads(server.stdout.readline())
    if statuses != expected:
        errors = [f"{each.name}: {each.read_text()}" for each in sorted(folder.glob("error*"))]
        pytest.fail("\n".join([f"the ranks ended with {statuses}", *errors]), pytrace=False)
    return True
