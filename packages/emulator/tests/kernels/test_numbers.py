"""Arithmetic and conversions give a GPU's results. The expected values are torch's or by hand."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from opstrata.emulator import emulate

pytestmark = pytest.mark.usefixtures("gpu")

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@triton.jit
def apply(inputs, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    if len(inputs) == 1:
        result = FUNCTION(tl.load(inputs[0] + at))
    else:
        result = FUNCTION(tl.load(inputs[0] + at), tl.load(inputs[1] + at))
    tl.store(out + at, result)


def applied(function, *inputs, dtype=None, **options):
    out = torch.empty(inputs[0].shape, dtype=dtype or inputs[0].dtype, device="cuda")
    apply[(1,)](tuple(each.cuda() for each in inputs), out, function, out.numel(), **options)
    return out.cpu()


def assert_same(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("h100", torch.bfloat16),
        ("h100", torch.float16),
        ("h100", torch.float8_e4m3fn),
        ("h100", torch.float8_e5m2),
        ("mi300x", torch.float8_e4m3fnuz),
        ("mi300x", torch.float8_e5m2fnuz),
    ],
    ids=str,
)
def test_narrowing_rounds_to_nearest_even_and_fp8_saturates(name, dtype):
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([every_half, torch.randint(-(2**31), 2**31, (2**16,)).int().view(torch.float32)])
    largest = torch.finfo(dtype).max
    expected = (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)
    with emulate(name):
        assert_same(applied(same, x, dtype=dtype), expected)
        assert_same(applied(same, expected, dtype=torch.float32), expected)


def test_rounding_toward_zero_drops_the_low_bits():
    @triton.jit
    def chop(x):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = torch.randn(256)
    assert_same(applied(chop, x), (x.view(torch.int32) & -(2**16)).view(torch.float32))


def test_a_float_becomes_the_nearest_integer_in_range_and_nan_becomes_zero():
    x = torch.tensor([1e20, -1e20, math.nan, -2.9, 2.9, math.inf, 40000.0, 200.0])
    top = 2**31 - 1
    assert applied(same, x, dtype=torch.int32).tolist() == [top, ~top, 0, -2, 2, top, 40000, 200]
    assert applied(same, x, dtype=torch.int16).tolist()[5:] == [32767, 32767, 200]


def test_a_float_becomes_a_byte_by_way_of_16_bits_as_in_the_ptx():
    x, out = torch.full((1,), 200.0, device="cuda"), torch.empty(1, dtype=torch.int8, device="cuda")
    assert "cvt.rzi.s16.f32" in apply[(1,)]((x,), out, same, 1).asm["ptx"]
    assert out.item() == 200 - 256


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_toward_zero(dtype):
    @triton.jit
    def formula(a, b):
        return (a * b + a // b - a % b) ^ (tl.maximum(a, b) >> 2) ^ (a << 3)

    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min + 1, limits.max, (2, 256), dtype=dtype)
    b[b == 0] = 1
    quotient = torch.div(a, b, rounding_mode="trunc")
    expected = (a * b + quotient - torch.fmod(a, b)) ^ (torch.maximum(a, b) >> 2) ^ (a << 3)
    assert torch.equal(applied(formula, a, b), expected)


def test_the_least_integer_over_minus_one_does_not_trap_the_host():
    @triton.jit
    def divide(a, b):
        return a // b + a % b

    least = torch.tensor([-(2**31)], dtype=torch.int32)
    assert applied(divide, least, -torch.ones_like(least)) == least


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_step_of_float_arithmetic_is_rounded_to_its_type(dtype):
    @triton.jit
    def formula(a, b):
        return tl.where(a > b, a * b + a, tl.abs(a - b) - 2.0)

    a, b = torch.randn(2, 256, dtype=dtype)
    expected = torch.where(a > b, a * b + a, (a - b).abs() - 2.0)
    assert_same(applied(formula, a, b, enable_fp_fusion=False), expected)


def test_a_product_is_fused_with_its_sum_unless_that_is_turned_off():
    @triton.jit
    def square_less_one(a):
        return a * a - 1

    x = torch.tensor([1 + 2.0**-12])
    assert applied(square_less_one, x).item() == 2.0**-11 + 2.0**-24
    assert applied(square_less_one, x, enable_fp_fusion=False).item() == 2.0**-11


def test_minimum_and_comparisons_treat_nan_as_asked():
    @triton.jit
    def drops(a, b):
        return tl.minimum(a, b)

    @triton.jit
    def keeps(a, b):
        return tl.maximum(a, b, tl.PropagateNan.ALL)

    @triton.jit
    def differs(a, b):
        return a != b

    a, b = torch.tensor([math.nan, 1, math.nan, 3]), torch.tensor([2, math.nan, math.nan, 3])
    assert_same(applied(drops, a, b), torch.fmin(a, b))
    assert_same(applied(keeps, a, b), torch.maximum(a, b))
    assert torch.equal(applied(differs, a, b, dtype=torch.bool), a != b)


@triton.jit
def device_function(x, out, NAME: tl.constexpr, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), getattr(libdevice, NAME)(tl.load(x + tl.arange(0, N))))


FUNCTIONS = {
    **{name: getattr(torch, name) for name in "exp exp2 log log2 log1p tanh erf erfinv".split()},  # noqa: SIM905
    "erfcx": torch.special.erfcx,
    "normcdfinv": torch.special.ndtri,
    "cyl_bessel_i0": torch.special.i0,
    "rint": torch.round,
    "rsqrt": torch.rsqrt,
    "isinf": torch.isinf,
    "signbit": torch.signbit,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_libdevice_is_right_to_the_last_bit_or_so(name):
    specials = torch.tensor(
        [0, -0.0, 1, -1, 1e-40, 1e-5, math.inf, -math.inf, 0.054, 0.055, 2.5, 30]
    )
    x = torch.cat([specials, torch.rand(500) * 2 - 1, torch.randn(512) * 20])
    x = x.nan_to_num(posinf=9, neginf=-9) if name == "cyl_bessel_i0" else x
    x[4] *= 1000 if name == "rsqrt" else 1  # It flushes a subnormal.
    out = torch.empty_like(x, device="cuda")
    device_function[(1,)](x.cuda(), out, name, len(x))
    expected = FUNCTIONS[name](x.double()).float()
    torch.testing.assert_close(out.cpu(), expected, rtol=2.0**-23, atol=1e-44, equal_nan=True)


def test_amds_device_library_and_directed_rounding():
    @triton.jit
    def bracket(a, b):
        return libdevice.div_ru(a, b) - libdevice.div_rd(a, b)

    @triton.jit
    def power(a, b):
        return libdevice.pow(a, b)

    a, b = torch.tensor([1.0, 1.0]), torch.tensor([3.0, 4.0])
    assert applied(bracket, a, b).tolist() == [2.0**-25, 0]
    with emulate("mi300x"):
        assert applied(power, b, b).tolist() == [27, 256]


@triton.jit
def product(a, b, out, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr = None):
    rows, inner = tl.arange(0, M), tl.arange(0, K)
    left = tl.load(a + rows[:, None] * K + inner)
    right = tl.load(b + inner[:, None] * M + rows)
    tl.store(out + rows[:, None] * M + rows, tl.dot(left, right, input_precision=PRECISION))


def multiplied(a, b, dtype=torch.float32, precision=None):
    out = torch.empty(len(a), len(a), dtype=dtype, device="cuda")
    product[(1,)](a.cuda(), b.cuda(), out, *a.shape, precision)
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_a_dot_of_narrow_numbers_accumulates_in_32_bits(dtype):
    a, b = (torch.randn(2, 32, 32) * 30).to(dtype)
    found = multiplied(a, b, torch.int32 if dtype == torch.int8 else torch.float32)
    torch.testing.assert_close(found.double(), a.double() @ b.double(), rtol=1e-6, atol=1e-2)


def test_a_float32_dot_keeps_ten_fraction_bits_unless_it_is_ieee_or_on_amd():
    a, identity = torch.randn(16, 16), torch.eye(16)
    assert_same(multiplied(a, identity), (a.view(torch.int32) & -(2**13)).view(torch.float32))
    assert_same(multiplied(a, identity, precision="ieee"), a)
    with emulate("mi300x"):
        assert_same(multiplied(a, identity), a)


def test_dot_scaled_unpacks_fp4_and_applies_each_groups_scale():
    @triton.jit
    def kernel(a, scales, b, out):
        i, k = tl.arange(0, 32), tl.arange(0, 64)
        packed = tl.load(a + i[:, None] * 32 + i)
        scale = tl.load(scales + i[:, None] * 2 + tl.arange(0, 2))
        right = tl.load(b + k[:, None] * 32 + i)
        tl.store(
            out + i[:, None] * 32 + i, tl.dot_scaled(packed, scale, "e2m1", right, None, "bf16")
        )

    codes, exponents = torch.randint(16, (32, 64)), torch.randint(125, 130, (32, 2))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    left = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (exponents - 127).repeat_interleave(
        32, 1
    )
    b, out = torch.randn(64, 32).bfloat16(), torch.empty(32, 32, device="cuda")
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    kernel[(1,)](packed.byte().cuda(), exponents.byte().cuda(), b.cuda(), out)
    torch.testing.assert_close(out.cpu(), left @ b.float(), rtol=1e-5, atol=1e-4)


def test_random_numbers_are_philoxs():
    @triton.jit
    def kernel(out):
        words = tl.randint4x(0, tl.zeros((1,), tl.int32))
        for i in tl.static_range(4):
            tl.store(out + i + tl.arange(0, 1), words[i].to(tl.uint32).to(tl.int64))

    out = torch.empty(4, dtype=torch.int64, device="cuda")
    kernel[(1,)](out)
    # Random123's known answer for Philox-4x32-10 with a counter and a key of zero.
    assert out.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@triton.jit
def quotients(a, b, whole, rest):
    at = tl.arange(0, 256)
    tl.store(whole + at, tl.load(a + at) // tl.load(b + at))
    tl.store(rest + at, tl.load(a + at) % tl.load(b + at))


def test_division_of_large_integers_by_positive_ones_is_exact(gpu):
    b = (2 ** (31 * torch.rand(256, dtype=torch.float64))).long()
    a = torch.randint(-(2**31), 2**31, (256,)) // b * b + torch.randint(-1, 2, (256,))
    a = a.clamp(-(2**31), 2**31 - 1)
    whole, rest = torch.zeros(2, 256, dtype=torch.int32, device="cuda")
    quotients[(1,)](a.int().cuda(), b.int().cuda(), whole, rest)
    assert whole.tolist() == a.div(b, rounding_mode="trunc").tolist()
    assert rest.tolist() == a.fmod(b).tolist()
