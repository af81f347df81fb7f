"""`opstrata verify` and `opstrata compile` need neither bench nor the catalogue."""

import subprocess
import sys

import pytest

KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def double_kernel(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < count), at < count)

def double(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    double_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
    return out

example = (torch.ones(100),)
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("command", "words"),
    [(["verify", "--case", "plain"], "Kernels: 1 passed"), (["compile"], "Calls: 1 built")],
)
def test_the_command_runs_and_warns_of_nothing(tmp_path, command, words):
    (tmp_path / "kernel.py").write_text(KERNEL)
    line = [sys.executable, "-m", "opstrata.verify", *command, "kernel.py:double"]
    done = subprocess.run(
        [*line, "--example", "example"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stdout + done.stderr
    assert words in done.stdout
