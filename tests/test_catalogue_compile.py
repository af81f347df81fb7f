"""The Triton kernels' budgets, on real shapes, for four GPUs that are not here."""

import pytest
import torch

from opstrata import kernels
from opstrata.bench._compile.building import compile_kernels
from opstrata.bench._compile.emulator import cross_compile
from opstrata.core import Op
from opstrata.signatures import get_benchmark_shapes, get_input_generator

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
TENSOR_CORES = {"sm_80": "mma", "sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "mfma"}
NEED_FP8 = ("quantize_fp8", "scaled_mm")
PRODUCTS = ("scaled_mm_kernel", "attend_kernel")
# These go where token ids point, join a few partial results, or load nothing.
NOT_STREAMING = ("count_kernel", "prompt_kernel", "output_kernel", "join_kernel", "clear_kernel")
WIDEST_SOFTMAX_ON_CHIP = 49152

every_op = pytest.mark.parametrize("name", OPS)
every_target = pytest.mark.parametrize("target", TENSOR_CORES)


def assert_within_budget(name, target, *, traffic, **selection):
    builds = compile_kernels(name, "triton", targets=[target], traffic=traffic, **selection).builds
    if name in NEED_FP8 and target in ("sm_80", "gfx942"):
        assert [(b.status, "needs fp8" in b.reason) for b in builds] == [("skipped", True)]
        return
    assert {(build.status, build.reason) for build in builds} == {("built", None)}
    for build in builds:
        for launch in build.launches:
            assert launch.spill_bytes == 0, build
            assert launch.load_bits == 128 or launch.name in NOT_STREAMING, build
            assert TENSOR_CORES[target] in launch.tensor_cores or launch.name not in PRODUCTS, build
    counted = [build for build in builds if build.traffic]
    assert bool(counted) == traffic
    for build in counted:
        twice = name == "softmax" and build.traffic.shape["vocab"] > WIDEST_SOFTMAX_ON_CHIP
        assert 1 <= build.traffic.ratio <= (1.505 if twice else 1.05), build


@every_op
@every_target
def test_llama_8b_in_bfloat16_is_within_budget(name, target):
    traffic = target == "sm_90" and name != "scaled_mm"
    assert_within_budget(name, target, traffic=traffic, shapes=[{}], dtypes=["bfloat16"])


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("softmax", {"vocab": 49152}, "bfloat16"), ("paged_attention", {}, "float32")],
    ids=["a whole vocabulary on chip", "three tf32 passes"],
)
def test_the_builds_with_the_most_registers_are_within_budget(name, shape, dtype):
    assert_within_budget(name, "sm_90", traffic=name == "softmax", shapes=[shape], dtypes=[dtype])


@pytest.mark.exhaustive
@every_op
@every_target
def test_every_real_shape_dtype_and_format_is_within_budget(name, target):
    dtypes = ["bfloat16", "float16", "float32"]
    assert_within_budget(name, target, traffic=name != "scaled_mm", dtypes=dtypes)


def binaries(name, arguments):
    with cross_compile("sm_90") as launches:
        OPS[name].kernels["triton"].function(**OPS[name].bind(**arguments))
    return {launch.binary for launch in launches}


@every_op
def test_a_new_token_count_does_not_recompile(name):
    shape = get_benchmark_shapes("opstrata", name)[0]
    lengths = {
        "paged_attention": ["context"],
        "get_token_bin_counts_and_mask": ["length"],
        "apply_penalties": ["prompt", "output"],
    }.get(name, [])
    for signature in OPS[name].kernels["triton"].formats[: None if name == "scaled_mm" else 1]:
        inputs = get_input_generator(
            "opstrata", name, torch.bfloat16, {}, format_signature=signature, device="meta"
        )
        first = binaries(name, inputs.generate(**shape))
        assert first
        for count in (2, 16, 17, 1, 256, 4099):
            for key in ("tokens", *lengths):
                assert binaries(name, inputs.generate(**{**shape, key: count})) == first, (
                    key,
                    count,
                )


def test_neither_batch_nor_sequence_length_of_a_strided_input_recompiles():
    def heads_of_fused_qkv(batch, length):
        qkv = torch.empty(batch, length, 48, 128, dtype=torch.bfloat16, device="meta")
        return {"x": qkv[:, :, :32].transpose(1, 2), "weight": qkv.new_empty(128)}

    sizes = [(1, 1), (1, 16), (16, 1), (3, 7)]
    assert len(set.union(*(binaries("rms_norm", heads_of_fused_qkv(*s)) for s in sizes))) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("rms_norm", {"hidden": 1}, {"cast_before_weight": True}),
        ("fused_add_rms_norm", {"hidden": 20001}, {"cast_before_weight": True}),
        ("gelu_and_mul", {"intermediate": 3}, {"approximate": "tanh"}),
        ("rope", {"query_heads": 1, "kv_heads": 0, "head_size": 3}, {"interleaved": True}),
        ("rope", {"query_heads": 130, "rotary": 24}, {"interleaved": True}),
        ("softmax", {"vocab": 1}, {}),
        ("softmax", {"vocab": 50257}, {}),
        ("quantize_fp8", {"hidden": 70001, "group_size": 40000}, {}),
        ("quantize_fp8", {"hidden": 5, "group_size": 1}, {}),
        ("scaled_mm", {"hidden": 0, "intermediate": 1, "bias": True}, {}),
        (
            "scaled_mm",
            {"hidden": 100, "intermediate": 130, "bias": True},
            {"out_dtype": torch.float32},
        ),
        ("write_kv_cache", {"kv_heads": 1, "head_size": 2100, "page_size": 1}, {}),
        ("paged_attention", {"kv_heads": 1, "head_size": 1, "page_size": 1}, {"soft_cap": 5.0}),
        ("paged_attention", {"head_size": 256, "page_size": 24}, {"window": 1}),
        ("apply_penalties", {"vocab": 1, "prompt": 0, "output": 0}, {}),
        ("get_token_bin_counts_and_mask", {"vocab": 1, "length": 0}, {}),
    ],
    ids=str,
)
def test_odd_sizes_and_options_that_the_emulator_takes_also_build(name, shape, options, target):
    inputs = get_input_generator("opstrata", name, torch.float16, {}, device="meta")
    arguments = inputs.generate(**{**get_benchmark_shapes("opstrata", name)[0], **shape})
    if name in NEED_FP8 and target == "gfx942":
        target = "sm_100"
    with cross_compile(target) as launches:
        OPS[name].kernels["triton"].function(**OPS[name].bind(**{**arguments, **options}))
    assert {launch.over_limit for launch in launches} == {None}
