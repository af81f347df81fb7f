"""A saved failure is a program that repeats it in a new process."""

import os
import subprocess
import sys
from functools import partial

import pytest
from launchers import add, randn

from opstrata.verify import Report, verify

pytestmark = pytest.mark.sampled("running_script")

PROGRAM = """
import torch, triton, triton.language as tl
from opstrata.core import op
from opstrata.platforms import Requirement
from opstrata.signatures import InputGenerator, set_input_generator, set_standard_shapes
from opstrata.verify import verify

BLOCK = 64

@triton.jit
def doubled(values):
    return 2 * values

@triton.autotune([triton.Config({}, num_warps=2)], key=[])
@triton.jit
def kernel(x, out, n, B: tl.constexpr):
    at = tl.arange(0, B)
    tl.store(out + at, doubled(tl.load(x + at, at < n)), at < n)

def launch(x):
    out = x.new_empty(x.shape)
    kernel[(1,)](x.contiguous(), out, x.numel(), BLOCK)
    return out

@op("scripts::twice")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@twice.kernel("one_block", platform=Requirement("cuda"), when=lambda x: x.numel() > 0)
def _(x):
    return launch(x)

class Inputs(InputGenerator):
    def generate(self, n):
        return {"x": self.randn(n)}

set_input_generator("scripts", "twice", Inputs)
set_standard_shapes("scripts", "twice", [{"n": 8}])

class Layer(torch.nn.Module):
    def forward(self, x):
        return launch(x)

first, second = lambda x: x * 3, lambda x: x * 2
reports = {
    "function": verify(Layer(), example=torch.randn(8), reference=second, case="x_dim0=65"),
    "op": verify(twice, dtype="float32", case="n=65"),
}
for name, report in reports.items():
    report.failures[0].save_script(f"{name}.py")
"""


def run(script):
    command = [sys.executable, str(script)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        command, capture_output=True, text=True, cwd=script.parent, env=environment, check=False
    )


def test_what_a_running_script_defines_is_copied_and_passes_once_it_is_mended(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    assert (done := run(tmp_path / "mine.py")).returncode == 0, done.stderr
    (tmp_path / "mine.py").unlink()
    for name in ("function", "op"):
        done = run(tmp_path / f"{name}.py")
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "out[64] was never written" in done.stdout
    script = tmp_path / "function.py"
    script.write_text(script.read_text().replace("BLOCK = 64", "BLOCK = 128"))
    assert run(script).returncode == 0


def test_a_launcher_in_a_module_is_imported_and_a_closure_is_copied(tmp_path):
    zero = randn(1) * 0
    report = verify(
        partial(add, variant="dense_y"),
        example={"x": randn(4, 64), "y": randn(4, 64)},
        reference=lambda a, b: a + b + zero,
        case="y:padded",
    )
    report.failures[0].save_script(tmp_path / "again.py")
    assert "from launchers import add" in (tmp_path / "again.py").read_text()
    done = run(tmp_path / "again.py")
    assert done.returncode == 1
    assert report.failures[0].message in done.stdout, done.stderr

    report.save(tmp_path / "report.json")
    with pytest.raises(ValueError, match="only a fresh report"):
        Report.load(tmp_path / "report.json").failures[0].save_script(tmp_path / "other.py")


def test_a_function_with_no_source_says_so_and_writes_nothing(tmp_path):
    typed_in = eval("lambda x: x * 3")
    report = verify(typed_in, example=randn(4), reference=lambda x: x * 2, case="plain")
    with pytest.raises(ValueError, match="move it into a file"):
        report.failures[0].save_script(tmp_path / "again.py")
    assert not list(tmp_path.iterdir())
