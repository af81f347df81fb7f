"""What cross-compiling says of a launch's speed: ptxas' warnings, resident programs and fill."""

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator._analysis.assembly import _performance_warnings
from opstrata.emulator._base import gpus
from opstrata.emulator._session.cross import cross_compile
from opstrata.platforms import use_platform


@triton.jit
def product(a, b, out, depth, STAGES: tl.constexpr):
    rows, lane = tl.arange(0, 64), tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in tl.range(0, depth, 64, num_stages=STAGES):
        left = tl.load(a + rows[:, None] * depth + start + lane)
        total = tl.dot(left, tl.load(b + (start + lane[:, None]) * 64 + rows), total)
    tl.store(out + rows[:, None] * 64 + rows, total)


def test_a_launch_says_what_it_fetches_ahead_and_how_much_of_the_gpu_it_fills():
    a = torch.empty(64, 4096, dtype=torch.float16, device="meta")
    with cross_compile("sm_90") as launches:
        product[(33,)](a, a, a, 4096, 1)
        product[(500,)](a, a, a, 4096, 4)
    plain, pipelined = launches
    assert (plain.fill, pipelined.fill) == (33 / 132, 1)
    assert plain.prefetched == 0 < pipelined.prefetched
    assert pipelined.resident == 228 // (pipelined.shared_bytes // 1024 + 1) < plain.resident


@pytest.mark.parametrize(
    ("gpu", "warps", "registers", "shared", "expected"),
    [
        ("h100", 4, 32, 0, 16),  # 2048 threads
        ("h100", 1, 32, 0, 32),  # 32 programs
        ("h100", 4, 168, 0, 3),  # 65536 registers
        ("h100", 4, 169, 0, 2),
        ("h100", 4, 32, 113 * 1024, 2),  # 228 KiB
        ("h100", 4, 32, 114 * 1024, 1),
        ("a100", 4, 32, 82 * 1024, 1),  # 164 KiB
        ("mi300x", 4, 128, 0, 4),
        ("mi300x", 4, 32, 32 * 1024, 2),  # 64 KiB
    ],
)
def test_resident_programs_follow_the_vendors_limits(gpu, warps, registers, shared, expected):
    with use_platform(gpu) as platform:
        assert gpus.programs_per_multiprocessor(platform, warps, registers, shared) == expected


def test_ptxas_warnings_about_speed_are_listed_once_each():
    warning = (
        "ptxas info    : (C7514) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized due to non wgmma instructions reading accumulator registers in function 'f'\n"
    )
    (found,) = _performance_warnings(2 * warning + "ptxas info    : Used 40 registers\n")
    assert found.startswith("C7514 wgmma.mma_async instructions are serialized")
    assert found.endswith("accumulator registers")
