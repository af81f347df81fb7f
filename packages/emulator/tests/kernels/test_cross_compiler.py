"""Building for GPUs that are not here. Counts vary with Triton's version, so these are budgets."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import emulate
from opstrata.emulator._session.cross import TARGETS, cross_compile

pytestmark = pytest.mark.sampled(4)


@triton.jit
def normalise(x, out, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < width
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    tl.store(out + at, row / tl.sum(row), inside)


@triton.jit
def square(x, out, N: tl.constexpr, K: tl.constexpr):
    rows, inner = tl.arange(0, N), tl.arange(0, K)
    a = tl.load(x + rows[:, None] * K + inner)
    tl.store(out + rows[:, None] * N + rows, tl.dot(a, a.T))


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def normalised(target, width, grid=(8,), **options):
    with cross_compile(target) as launches:
        block = triton.next_power_of_2(width)
        normalise[grid](meta(8, width), meta(8, width), width, block, **options)
    (launch,) = launches
    return launch


@pytest.mark.parametrize("target", TARGETS)
def test_aligned_rows_load_128_bits_and_do_not_spill(target):
    launch = normalised(target, 4096)
    assert (launch.load_bits, launch.spill_bytes, launch.over_limit) == (128, 0, None)
    assert 8 <= launch.registers <= 64
    assert launch.tensor_cores == ()


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_an_odd_width_loads_one_element_at_a_time(target):
    assert normalised(target, 1023).load_bits == 16


@pytest.mark.exhaustive
def test_a_row_too_wide_for_the_registers_spills():
    assert normalised("sm_90", 16384, num_warps=1).spill_bytes > 0


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("sm_80", "mma"), ("sm_90", "wgmma"), ("sm_100", "tcgen05.mma"), ("gfx942", "mfma")],
)
def test_each_target_uses_its_own_tensor_cores(target, instruction):
    with cross_compile(target) as launches:
        square[(1,)](meta(64, 32), meta(64, 64), 64, 32)
    assert launches[0].tensor_cores == (instruction,)


def test_a_grid_over_the_limit_is_named():
    assert "65535" in normalised("sm_90", 4096, grid=(1, 70000)).over_limit


def test_compiling_and_emulating_can_alternate():
    with emulate("a100"):
        out = torch.empty(1, 2, device="cuda")
        normalise[(1,)](torch.tensor([[1.0, 3.0]], device="cuda"), out, 2, 2)
    assert normalised("sm_80", 32).registers > 0
    assert out.tolist() == [[0.25, 0.75]]
