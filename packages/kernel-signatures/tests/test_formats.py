import dataclasses
import pickle

import pytest
import torch

from opstrata.signatures import (
    MXFP8_BLOCK_SCALE,
    ScaleFormat,
    TensorFormat,
    dense_tensor_format,
    dequantize,
    format_signature,
    format_signatures,
    quantize,
    tensor_format,
)

E4M3, F32 = torch.float8_e4m3fn, torch.float32
HALF, BF16 = TensorFormat(torch.float16), TensorFormat(torch.bfloat16)


def fp8(granularity, block=None):
    return TensorFormat(E4M3, "scaled-fp8", ScaleFormat(F32, granularity, block))


def meta(*shape, dtype=F32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_formats_are_frozen_values_that_print():
    assert len({fp8("block", [1, 128]), fp8("block", (1, 128))}) == 1
    assert str(fp8("block", (1, 128))) == "scaled-fp8[float8_e4m3fn, float32 scale per 1x128 block]"
    with pytest.raises(dataclasses.FrozenInstanceError):
        HALF.format = "mxfp8"


@pytest.mark.parametrize(
    ("name", "dtype", "scale_dtype", "block"),
    [
        ("mxfp8", E4M3, torch.float8_e8m0fnu, 32),
        ("mxfp4", torch.uint8, torch.float8_e8m0fnu, 32),
        ("nvfp4", torch.uint8, E4M3, 16),
    ],
)
def test_a_standard_format_knows_its_scale(name, dtype, scale_dtype, block):
    standard = TensorFormat(dtype, name)
    assert standard.scale == ScaleFormat(scale_dtype, "block", (block,))
    assert standard == TensorFormat(dtype, name, ScaleFormat(scale_dtype, "block", (1, block)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ScaleFormat("float32", "tensor"), TypeError, "torch.dtype"),
        (lambda: ScaleFormat(F32, "row"), ValueError, "'tensor', 'channel', 'block'"),
        (lambda: ScaleFormat(F32, "block"), ValueError, "positive sizes"),
        (lambda: ScaleFormat(F32, "block", (0, 128)), ValueError, "positive sizes"),
        (lambda: ScaleFormat(F32, "block", 128), ValueError, "positive sizes"),
        (lambda: ScaleFormat(F32, "tensor", (1,)), ValueError, "goes with granularity 'block'"),
        (lambda: TensorFormat(E4M3, "fp8"), ValueError, "'scaled-fp8'"),
        (lambda: TensorFormat(E4M3, "scaled-fp8"), ValueError, "needs a scale"),
        (lambda: TensorFormat(E4M3, "scaled-fp8", "tensor"), TypeError, "ScaleFormat"),
        (lambda: TensorFormat(E4M3, scale=ScaleFormat(F32, "tensor")), ValueError, "no scale"),
        (lambda: TensorFormat(torch.float8_e4m3fnuz, "mxfp8"), ValueError, "dtype of mxfp8"),
        (lambda: TensorFormat(E4M3, "mxfp8", ScaleFormat(F32, "block", (32,))), ValueError, "e8m0"),
        (
            lambda: TensorFormat(torch.uint8, "nvfp4", ScaleFormat(E4M3, "block", (32,))),
            ValueError,
            r"block_shape \(16,\)",
        ),
        (lambda: format_signatures((), "dense", F32), ValueError, "roles is empty"),
        (lambda: format_signatures("x", "dense", F32) | {F32}, TypeError, "lists of signatures"),
        (
            lambda: format_signatures("x", "dense", F32) | format_signature(x=HALF),
            TypeError,
            "lists of signatures",
        ),
        (lambda: tensor_format("mxfp8", E4M3, scale=fp8("tensor").scale), ValueError, "e8m0"),
        (lambda: format_signature(x=F32), TypeError, "role x must be a TensorFormat"),
        (lambda: format_signatures("x", "dense", set()), ValueError, "empty"),
    ],
)
def test_a_format_that_makes_no_sense_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_signature_is_a_read_only_mapping_whatever_the_order_of_its_roles():
    signature = format_signature(x=HALF, weight=BF16)
    same = {signature, format_signature(weight=BF16, x=HALF), pickle.loads(pickle.dumps(signature))}
    assert len(same) == 1
    assert signature != format_signature(x=BF16, weight=HALF)
    assert dict(signature) == {"x": HALF, "weight": BF16}
    assert str(signature) == "weight: bfloat16, x: float16"
    with pytest.raises(TypeError):
        signature["x"] = BF16


def test_there_is_one_signature_for_each_dtype_in_a_fixed_order():
    assert format_signatures(iter("ab"), "dense", [torch.float16, torch.bfloat16] * 2) == (
        format_signature(a=BF16, b=BF16),
        format_signature(a=HALF, b=HALF),
    )
    assert format_signatures("weight", "scaled-fp8", E4M3, scale=ScaleFormat(F32, "tensor")) == (
        format_signature(weight=fp8("tensor")),
    )


def test_signatures_are_joined_in_a_fixed_order_without_repeats():
    half, bf16, single = (format_signature(x=each) for each in (HALF, BF16, TensorFormat(F32)))
    halves = format_signatures("x", "dense", {torch.float16, torch.bfloat16})
    assert halves | format_signatures("x", "dense", {F32, torch.float16}) == (bf16, half, single)
    assert frozenset({single, half}) | halves | [bf16] == (half, single, bf16)


def test_a_signature_with_no_roles_accepts_every_call():
    assert format_signature().rejects({"x": meta(1)}) is None
    assert str(format_signature()) == "any format"


def test_tokenspeeds_spellings_give_the_same_formats():
    assert dense_tensor_format(torch.float16) == tensor_format("dense", torch.float16) == HALF
    assert tensor_format("mxfp8", E4M3, scale=MXFP8_BLOCK_SCALE) == TensorFormat(E4M3, "mxfp8")
    tiles = fp8("block", (128, 128))
    assert tensor_format("mxfp8", E4M3, scale=tiles.scale) == tiles
    assert format_signatures("a", "mxfp8", E4M3, scale=tiles.scale) == (format_signature(a=tiles),)


@pytest.mark.parametrize(("dtype", "stored"), [(torch.uint8, [0x40, 0x30]), (F32, [2.0, 0.5])])
def test_an_nvfp4_scale_may_be_stored_as_its_bits_or_as_float32(dtype, stored):
    nvfp4 = tensor_format("nvfp4", torch.uint8, scale=ScaleFormat(dtype, "block", (16,)))
    values = torch.tensor([12.0, -3.0, float("inf")]).repeat_interleave(16)
    data, scale = quantize(values, nvfp4)
    assert (scale.dtype, scale[:2].tolist()) == (dtype, stored)
    back = dequantize(data, scale, nvfp4)
    assert torch.equal(back[:32], values[:32])
    assert back[32:].isnan().all()


def test_dtypes_alone_decide_only_for_dense_roles():
    assert format_signature(x=HALF, y=TensorFormat(E4M3)).by_dtype
    assert not format_signature(x=HALF, y=fp8("tensor")).by_dtype


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"bias": None}, None),
        ({"a_scale": meta(1, 8)}, None),
        ({"bias": meta(8)}, "bias is float32, expected float16"),
        ({"bias": 1.0}, "bias is float, expected a tensor of float16"),
        (
            {"a_scale": None},
            "a_scale is missing, expected a tensor with a float32 scale per channel of a",
        ),
        ({"a_scale": meta(4, 1, dtype=torch.float16)}, "a_scale is float16, expected float32"),
        (
            {"a_scale": meta(4)},
            "a_scale has shape [4], expected [4, 1] or [1, 8] "
            "for a float32 scale per channel of a [4, 8]",
        ),
    ],
)
def test_a_rejection_says_which_role_differs_and_how(changes, reason):
    call = {"a": meta(4, 8, dtype=E4M3), "a_scale": meta(4, 1), "bias": meta(8, dtype=torch.half)}
    assert format_signature(a=fp8("channel"), bias=HALF).rejects(call | changes) == reason


def test_a_role_that_is_no_argument_is_reported():
    assert format_signature(w=HALF).rejects({"x": None}) == "w is not among the arguments (x)"


@pytest.mark.parametrize(
    ("sizes", "a_scale", "b_scale", "accepted"),
    [
        ((5, 300, 200), (), (1,), {"tensor"}),
        ((5, 300, 200), (5, 1), (1, 200), {"channel"}),
        ((5, 300, 200), (5, 3), (3, 2), {"block"}),
        ((5, 300, 200), (5, 2), (2, 1), set()),
        ((5, 128, 1), (5, 1), (1, 1), {"channel", "block"}),
        ((1, 64, 1), (1, 1), (1, 1), {"tensor", "channel", "block"}),
        ((0, 256, 8), (0, 1), (1, 8), {"channel"}),
        ((5, 0, 8), (5, 0), (0, 1), {"block"}),
    ],
)
def test_a_matmul_is_accepted_by_every_scaling_that_fits_it(sizes, a_scale, b_scale, accepted):
    m, k, n = sizes
    call = {"a": meta(m, k, dtype=E4M3), "b": meta(k, n, dtype=E4M3)}
    call |= {"a_scale": meta(*a_scale), "b_scale": meta(*b_scale)}
    signatures = {
        "tensor": format_signature(a=fp8("tensor"), b=fp8("tensor")),
        "channel": format_signature(a=fp8("channel"), b=fp8("channel")),
        "block": format_signature(a=fp8("block", (1, 128)), b=fp8("block", (128, 128))),
    }
    assert {name for name, each in signatures.items() if each.rejects(call) is None} == accepted
