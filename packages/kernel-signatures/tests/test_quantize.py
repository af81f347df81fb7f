import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opstrata.signatures import ScaleFormat, TensorFormat, dequantize, format_signature, quantize

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu


def fp8(granularity, block=None, dtype=E4M3, scale=torch.float32):
    return TensorFormat(dtype, "scaled-fp8", ScaleFormat(scale, granularity, block))


def magnitudes(mantissa_bits, bias, count):
    """A small float type's first `count` codes, by the formula in the OCP specifications."""
    steps = 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(count))
    return [((e > 0) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in fields]


E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
TABLES = {
    E4M3: magnitudes(3, 7, 127),
    E5M2: magnitudes(2, 15, 124),
    torch.float8_e4m3fnuz: magnitudes(3, 8, 128),
    torch.float8_e5m2fnuz: magnitudes(2, 16, 128),
    torch.uint8: E2M1,
    torch.float4_e2m1fn_x2: E2M1,
}
MXFP8, MXFP4 = TensorFormat(E4M3, "mxfp8"), TensorFormat(torch.uint8, "mxfp4")
NVFP4 = TensorFormat(torch.uint8, "nvfp4")
FORMATS = [
    fp8("tensor"),
    fp8("channel"),
    fp8("channel", dtype=E5M2, scale=torch.bfloat16),
    fp8("channel", dtype=torch.float8_e4m3fnuz),
    fp8("block", (1, 8), dtype=torch.float8_e5m2fnuz),
    fp8("block", (2, 16)),
    fp8("block", (8,), scale=E8M0),
    MXFP8,
    TensorFormat(E5M2, "mxfp8"),
    MXFP4,
    TensorFormat(torch.float4_e2m1fn_x2, "mxfp4", ScaleFormat(torch.uint8, "block", (32,))),
    NVFP4,
]
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def round_trip(tensor, format, **options):
    return dequantize(*quantize(tensor, format, **options), format, **options)


def as_bytes(*values):
    return torch.tensor(values, dtype=torch.uint8)


def nearest(value, table):
    """Round to nearest, ties to the even code, saturating."""
    code = min(range(len(table)), key=lambda code: (abs(table[code] - abs(value)), code % 2))
    return math.copysign(table[code], value)


@pytest.mark.parametrize(
    ("dtype", "least", "greatest"),
    [
        (E4M3, 2**-9, 448),
        (E5M2, 2**-16, 57344),
        (torch.float8_e4m3fnuz, 2**-10, 240),
        (torch.float8_e5m2fnuz, 2**-17, 57344),
    ],
)
def test_every_fp8_code_has_its_published_value(dtype, least, greatest):
    table, format = TABLES[dtype], fp8("tensor", dtype=dtype)
    data, scale = quantize(torch.tensor(table), format)
    assert data.view(torch.uint8).tolist() == list(range(len(table)))
    values = dequantize(data, scale, format).tolist()
    assert (values, values[1], values[-1]) == (table, least, greatest)


@pytest.mark.parametrize(("format", "one"), [(MXFP4, 127), (NVFP4, 0x38)])
def test_every_fp4_code_has_its_published_value_and_the_low_half_comes_first(format, one):
    values = [*E2M1, *(-value for value in E2M1)]
    data, scale = quantize(torch.tensor(values), format)
    assert data.tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    assert scale.view(torch.uint8).tolist() == [one]
    assert dequantize(data, scale, format).tolist() == values


def test_every_e8m0_code_is_its_power_of_two_and_the_last_is_nan():
    scale = as_bytes(*range(256)).view(E8M0)[:, None]
    values = dequantize(torch.ones(256, 1).to(E4M3), scale, MXFP8).flatten().tolist()
    assert values[:255] == [2.0 ** (code - 127) for code in range(255)]
    assert math.isnan(values[255])


def test_fp4_ties_go_to_the_even_code_and_large_values_saturate():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -7.9])
    assert round_trip(values, MXFP4).tolist() == [0, 1, 1, 2, 2, 4, 4, -6]


@pytest.mark.parametrize(("format", "emax"), [(MXFP8, 8), (FORMATS[8], 15), (MXFP4, 2)])
def test_an_mx_scale_steps_exactly_at_a_power_of_two(format, emax):
    powers = torch.tensor([[2.0**power] * 2 for power in range(-126, 128)])
    for values, step in (powers, 0), (powers.nextafter(torch.tensor(0.0)), -1):
        codes = quantize(values, format)[1].view(torch.uint8).flatten().tolist()
        assert codes == [max(power + step - emax + 127, 0) for power in range(-126, 128)]


@every_format
@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.integers(1, 3), st.integers(1, 35), st.integers(-12, 12), st.integers(0, 2**16))
def test_each_block_agrees_with_a_scalar_model(format, rows, pairs, exponent, seed):
    rng, width = torch.Generator().manual_seed(seed), 2 * pairs
    x = torch.randn(width, rows, generator=rng).T.pow(3) * 2.0**exponent
    data, scale = quantize(x, format)
    assert format_signature(x=format).rejects({"x": data, "x_scale": scale}) is None
    assert data.is_contiguous()
    assert scale.is_contiguous()
    restored, table = dequantize(data, scale, format), TABLES[format.storage_dtype]
    factors = (scale.view(E8M0) if scale.dtype == torch.uint8 else scale).float()
    whole = (rows if format.scale.granularity == "tensor" else 1, width)
    tall, wide = (1, *(format.scale.block_shape or whole))[-2:]
    for i, j in itertools.product(range(0, rows, tall), range(0, width, wide)):
        where, factor = (slice(i, i + tall), slice(j, j + wide)), factors[i // tall, j // wide]
        amax = x[where].abs().max().item()
        if format.format.startswith("mx"):
            assert factor == 2.0 ** (math.floor(math.log2(amax)) - math.floor(math.log2(table[-1])))
        elif format == NVFP4:
            assert factor == max(nearest(amax / 6, TABLES[E4M3]), 2**-9)
        elif scale.dtype == E8M0:
            assert factor == 2.0 ** math.ceil(math.log2(amax / table[-1]))
        else:
            assert factor.item() == pytest.approx(amax / table[-1], torch.finfo(scale.dtype).eps, 0)
        codes = [nearest(value, table) for value in (x[where] / factor).flatten().tolist()]
        assert torch.equal(restored[where].flatten(), torch.tensor(codes) * factor)


@every_format
@pytest.mark.parametrize("shape", [(3, 34), (2, 3, 34), (0, 34), (3, 0), (0, 0)])
def test_zeros_empty_tensors_and_meta_tensors_keep_their_shape(format, shape):
    zeros = torch.zeros(shape, dtype=torch.bfloat16)
    data, scale = quantize(zeros, format)
    assert torch.equal(dequantize(data, scale, format), zeros.float())
    assert ((scale.view(E8M0) if scale.dtype == torch.uint8 else scale).float() > 0).all()
    on_meta = quantize(zeros.to("meta"), format)
    assert [(t.shape, t.dtype) for t in on_meta] == [(t.shape, t.dtype) for t in (data, scale)]
    assert dequantize(*on_meta, format).shape == shape


@every_format
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_never_comes_back_finite_and_spoils_no_more_than_it_must(format, bad):
    x = torch.linspace(0, 3, 128).reshape(2, 64)
    expected = round_trip(x, format)
    spoilt = format.scale.block_shape[-1] if "fp4" in format.format else 1
    expected[0, :spoilt] = bad if format.storage_dtype == E5M2 else math.nan
    x[0, 0] = bad
    torch.testing.assert_close(round_trip(x, format), expected, rtol=0, atol=0, equal_nan=True)


@every_format
@pytest.mark.parametrize("value", [1e-45, 1e-38, torch.finfo(torch.float32).max])
def test_the_ends_of_float32_stay_finite(format, value):
    assert round_trip(torch.full((2, 4), value), format).isfinite().all()


def test_transposed_row_scales_are_column_scales():
    b = torch.tensor([[1.0, 300.0], [2.0, -100.0], [4.0, 50.0]])
    data, scale = quantize(b.T, fp8("channel"))
    assert torch.equal(scale.T, torch.tensor([[4.0, 300.0]]) / 448)
    torch.testing.assert_close(dequantize(data.T, scale.T, fp8("channel")), b, rtol=2**-4, atol=0)


@pytest.mark.parametrize("tensor_scale", [2.0**20, torch.tensor([2.0**20])])
def test_nvfp4_reaches_further_with_its_second_scale(tensor_scale):
    x = torch.tensor(E2M1) * 2.0**25
    assert round_trip(x, NVFP4).max() == 6 * 448
    assert torch.equal(round_trip(x, NVFP4, tensor_scale=tensor_scale), x)


def test_dense_is_a_fresh_cast_with_no_scale():
    x = torch.tensor([1 + 2**-9, 3.0])
    assert round_trip(x, TensorFormat(torch.bfloat16)).tolist() == [1, 3]
    data, scale = quantize(x, TensorFormat(torch.float32))
    assert scale is None
    assert data.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(torch.ones(3), MXFP4), "must be even"),
        (lambda: quantize(torch.ones(()), MXFP4), "too few dimensions"),
        (lambda: quantize(torch.ones(4), fp8("block", (2, 2))), "too few dimensions"),
        (lambda: quantize(torch.ones(4), MXFP4, tensor_scale=2.0), "only nvfp4"),
        (lambda: quantize(torch.ones(4), NVFP4, tensor_scale=0.0), "one positive number"),
        (lambda: dequantize(as_bytes(1), None, MXFP4), "scale is missing"),
        (lambda: dequantize(as_bytes(1), as_bytes(1, 2).view(E8M0), MXFP4), r"expected \[1\]"),
        (lambda: dequantize(as_bytes(1), torch.ones(1), TensorFormat(torch.uint8)), "pass None"),
    ],
)
def test_a_wrong_call_says_what_was_expected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
