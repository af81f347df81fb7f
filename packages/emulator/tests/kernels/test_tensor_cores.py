"""`tl.dot` sums as the instruction that Triton emits does. The oracle works in exact fractions."""

import math
import re
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl

from opstrata.emulator import emulate

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@triton.jit
def product(a, b, sums, SHAPE: tl.constexpr, PRECISION: tl.constexpr, IMPRECISE: tl.constexpr):
    m, n, k = tl.arange(0, SHAPE[0]), tl.arange(0, SHAPE[1]), tl.arange(0, SHAPE[2])
    left, right = tl.load(a + m[:, None] * SHAPE[2] + k), tl.load(b + k[:, None] * SHAPE[1] + n)
    at = sums + m[:, None] * SHAPE[1] + n
    start = tl.load(at)
    result = tl.dot(
        left, right, start, PRECISION, max_num_imprecise_acc=IMPRECISE, out_dtype=start.dtype
    )
    tl.store(at, result)


def multiplied(a, b, start, precision=None, imprecise=None, warps=4):
    """The result, and the compiled kernel."""
    sums, shape = start.cuda(), (*start.shape, len(b))
    compiled = product[(1,)](a.cuda(), b.cuda(), sums, shape, precision, imprecise, num_warps=warps)
    return sums.cpu(), compiled


def exponent(value, dtype):
    return math.frexp(max(abs(value), torch.finfo(dtype).smallest_normal))[1] - 1


def cut(value, power):
    unit = Fraction(2) ** power
    return math.trunc(value / unit) * unit


def by_the_rule(row, column, total, dtype, block, bits, sum_dtype=torch.float32):
    for first in range(0, len(row), block):
        pairs = list(zip(row, column, strict=True))[first : first + block]
        terms = [
            (Fraction(a) * Fraction(b), exponent(a, dtype) + exponent(b, dtype)) for a, b in pairs
        ]
        terms.append((Fraction(total), exponent(total, sum_dtype)))
        largest = max((power for value, power in terms if value), default=0)
        exact = sum(cut(value, largest - bits) for value, _ in terms)
        if sum_dtype == torch.float16:
            total = torch.tensor(float(exact), dtype=torch.float64).numpy().astype("float16").item()
        else:
            total = float(cut(exact, exponent(exact, sum_dtype) - min(bits, 23)))
    return total


def assert_follows_rule(found, a, b, start, block, bits):
    rows, columns = a.double().tolist(), b.double().T.tolist()
    for i in range(0, len(rows), 9):
        for j in range(0, len(columns), 5):
            total = start[i, j].item()
            expected = by_the_rule(rows[i], columns[j], total, a.dtype, block, bits, start.dtype)
            assert found[i, j].item() == expected, (i, j)


def operands(dtype, rows=64, columns=16, depth=64, spread=3, scale=1.0):
    """With signs, zeros, and exponents that differ."""
    generator = torch.Generator().manual_seed(rows + columns + depth)

    def draw(*shape):
        powers = torch.randint(-spread, 2, shape, generator=generator)
        is_zero = torch.rand(shape, generator=generator) < 0.1
        return torch.randn(shape, generator=generator) * 2.0**powers * ~is_zero * scale

    a, b = draw(rows, depth).to(dtype), draw(depth, columns).to(dtype)
    if dtype == torch.float32:
        a, b = a.half().float(), b.half().float()
    return a, b, draw(rows, columns) * scale


@pytest.mark.parametrize(
    ("name", "dtype", "block", "bits"),
    [
        ("a100", torch.float16, 8, 24),
        ("a100", torch.bfloat16, 8, 24),
        ("a100", torch.float32, 4, 24),
        ("h100", torch.float16, 16, 25),
        ("h100", torch.float32, 8, 25),
        ("h100", E4M3, 32, 13),
        ("h100", E5M2, 32, 13),
        ("b200", torch.bfloat16, 16, 25),
        ("b200", E4M3, 32, 25),
    ],
    ids=str,
)
def test_each_gpu_aligns_and_cuts_its_blocks(name, dtype, block, bits):
    a, b, start = operands(dtype, spread=16 if dtype.itemsize == 2 else 8)
    with emulate(name):
        assert_follows_rule(multiplied(a, b, start)[0], a, b, start, block, bits)


@pytest.mark.parametrize("scale", [2.0**-70, 2.0**-55, 2.0**-48, 2.0**60])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 64)])
def test_the_rule_holds_at_the_ends_of_the_range_and_for_any_shape(gpu, scale, rows, columns):
    a, b, start = operands(torch.bfloat16, rows, columns, 32, scale=scale)
    assert_follows_rule(multiplied(a, b, start)[0], a, b, start, 16, 25)


@pytest.mark.parametrize(
    ("name", "dtype", "block"), [("h100", torch.float16, 16), ("b200", E4M3, 32)], ids=str
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_fractions_add_up(name, dtype, block, sign):
    largest = 2 - torch.finfo(dtype).eps
    a, b = torch.full((64, 32), sign * largest).to(dtype), torch.full((32, 16), largest).to(dtype)
    start = torch.full((64, 16), sign * 1.999)
    with emulate(name):
        assert_follows_rule(multiplied(a, b, start)[0], a, b, start, block, 25)


@pytest.mark.parametrize("scale", [2.0**-8, 1])
def test_a_float16_accumulator_is_rounded_after_each_block(gpu, scale):
    a, b, start = operands(torch.float16, scale=scale)
    assert_follows_rule(multiplied(a, b, start.half())[0], a, b, start.half(), 16, 25)


def test_infinities_and_nan_reach_only_their_own_rows_and_columns(gpu):
    a, b, start = operands(torch.bfloat16, 16, 16, 16)
    clean, _ = multiplied(a, b, start)
    a[1, 2], b[3, 4], start[5, 6], a[7, 8], b[8, 9] = math.inf, math.nan, -math.inf, 3e38, 1e9
    found, expected = multiplied(a, b, start)[0], (a.double() @ b.double() + start).float()
    special = ~expected.isfinite()
    torch.testing.assert_close(found[special], expected[special], equal_nan=True)
    assert torch.equal(found[8:, :4], clean[8:, :4])


@pytest.mark.parametrize(
    ("name", "rows", "columns", "warps", "imprecise"),
    [
        ("h100", 64, 16, 8, None),
        ("h100", 64, 8, 4, None),
        ("h100", 64, 4, 4, None),
        ("h100", 32, 16, 4, None),
        ("h100", 64, 16, 2, None),
        ("h100", 64, 16, 4, 0),
        ("b200", 64, 16, 8, None),
        ("b200", 64, 16, 16, None),
        ("b200", 32, 16, 4, None),
    ],
)
def test_fp8_follows_the_instruction_that_is_emitted(name, rows, columns, warps, imprecise):
    a, b, start = operands(E5M2, rows, columns, spread=14)
    with emulate(name):
        found, compiled = multiplied(a, b, start, None, imprecise, warps)
        emitted = re.search(r"wgmma\.mma|tcgen05\.mma|mma\.sync\S*\.f16", compiled.asm["ptx"])[0]
    block, bits = {"wgm": (32, 13), "tcg": (32, 25), "mma": (16, 25)}[emitted[:3]]
    assert_follows_rule(found, a, b, start, block, bits)


def test_hoppers_short_sums_are_added_in_float32_as_often_as_asked(gpu):
    a, b, start = operands(E4M3, depth=128)
    expected = start.clone()
    for part in (slice(0, 64), slice(64, 128)):
        expected += multiplied(a[:, part].contiguous(), b[part], torch.zeros_like(start))[0]
    assert torch.equal(multiplied(a, b, start, imprecise=64)[0], expected)


def test_tf32x3_is_three_dots_of_the_operands_parts(gpu):
    def parts(x):
        big = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        return big, x - big

    a, b, start = torch.randn(3, 32, 32)
    (a_big, a_small), (b_big, b_small) = parts(a), parts(b)
    expected = torch.zeros(32, 32)
    for left, right in ((a_small, b_big), (a_big, b_small), (a_big, b_big)):
        expected, _ = multiplied(left, right, expected)
    assert torch.equal(multiplied(a, b, start, "tf32x3")[0], expected + start)


def test_amd_rounds_a_float16_accumulator_once():
    a, b = torch.zeros(32, 64).half(), torch.ones(64, 32).half()
    a[:, ::16] = 0.75
    with emulate("mi300x"):
        found, compiled = multiplied(a, b, torch.full((32, 32), 2048.0).half())
        assert "v_mfma_f32" in compiled.asm["amdgcn"]
    assert found.unique().tolist() == [2052]
