"""The Triton kernels' budgets, on real shapes, for four GPUs that are not here."""

from unittest import mock

import pytest
import torch
import triton

from opstrata import kernels
from opstrata.core import Op
from opstrata.emulator import emulate
from opstrata.emulator.internal import cross_compile
from opstrata.harness.lookup import find_dtype
from opstrata.kernels._launching import Gpu
from opstrata.signatures import get_benchmark_shapes, get_input_generator
from opstrata.verify._compile.building import compile_job
from opstrata.verify._running.job import Job
from opstrata.verify._subject import subject_of

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
TENSOR_CORES = {"sm_80": "mma", "sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "mfma"}
NEED_FP8 = ("quantize_fp8", "scaled_mm", "write_fp8_kv_cache")
PRODUCTS = ("scaled_mm_kernel", "attend_kernel", "varlen_kernel", "experts_kernel")
# These go where ids point, join a few partial results, or load a few bytes or nothing.
NOT_STREAMING = ("count_kernel", "prompt_kernel", "output_kernel", "join_kernel", "clear_kernel")
NOT_STREAMING += ("group_kernel", "route_kernel", "weighted_sum_kernel", "sum_splits_kernel")
WIDEST_SOFTMAX_ON_CHIP = 49152
# Bytes moved over the minimum, for the ops that are held to more than 1.05 or to nothing.
MOST_TRAFFIC = {"paged_attention": 1.6, "varlen_attention": 2, "sample": 4}
UNCOUNTED = ("scaled_mm", "fused_moe")

every_op = pytest.mark.parametrize("name", OPS)
every_target = pytest.mark.parametrize("target", TENSOR_CORES)


def builds_of(name, target="sm_90", shapes=None, dtypes=(), traffic=False):
    subject = subject_of(name)
    job = Job(
        subject, subject.op.kernels["triton"], torch.device("cpu"), list(map(find_dtype, dtypes))
    )
    return compile_job(job, [target], shapes, traffic, estimates=False).builds


def assert_within_budget(name, target, *, traffic, **selection):
    builds = builds_of(name, target, traffic=traffic, **selection)
    if name in NEED_FP8 and target == "sm_80":
        assert [(b.status, "needs fp8" in b.reason) for b in builds] == [("skipped", True)]
        return
    lacking = {"gfx942": (), "sm_80": ("float8",)}.get(target, ("fnuz",))
    builds = [b for b in builds if not any(word in (b.format or "") for word in lacking)]
    assert {(build.status, build.reason) for build in builds} == {("built", None)}
    for build in builds:
        for launch in build.launches:
            assert (launch.spill_bytes, launch.warnings) == (0, ()), build
            assert launch.resident >= 1, build
            assert launch.load_bits == 128 or launch.name in NOT_STREAMING, build
            if launch.name in PRODUCTS:
                assert_product_within_budget(build, launch, target)
    counted = [build for build in builds if build.traffic]
    assert bool(counted) == traffic
    for build in counted:
        twice = name == "softmax" and build.traffic.shape["vocab"] > WIDEST_SOFTMAX_ON_CHIP
        assert 1 <= build.traffic.ratio <= (1.505 if twice else MOST_TRAFFIC.get(name, 1.05)), build


def assert_product_within_budget(build, launch, target):
    if build.dtype == "float32" and launch.name != "scaled_mm_kernel":
        assert launch.tensor_cores, build
        return
    assert TENSOR_CORES[target] in launch.tensor_cores, build
    if target != "gfx942":
        assert launch.prefetched > 0, build
    if target == "sm_90" and build.shape["tokens"] == 1:
        assert launch.resident >= 2, build
        assert launch.fill >= 0.7, build


@pytest.mark.sampled("sm_90-(rms_norm|rope|softmax)|gfx942-rms")
@every_op
@every_target
def test_the_first_real_shape_in_bfloat16_is_within_budget(name, target):
    traffic = target == "sm_90" and name not in UNCOUNTED
    assert_within_budget(name, target, traffic=traffic, shapes=[{}], dtypes=["bfloat16"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("softmax", {"vocab": 49152}, "bfloat16"), ("paged_attention", {}, "float32")],
    ids=["a whole vocabulary on chip", "three tf32 passes"],
)
def test_the_builds_with_the_most_registers_are_within_budget(name, shape, dtype):
    assert_within_budget(name, "sm_90", traffic=name == "softmax", shapes=[shape], dtypes=[dtype])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("paged_attention", {"query_heads": 28, "kv_heads": 4}),
        ("varlen_attention", {"tokens": 1, "context": 4096}),
        ("scaled_mm", {"hidden": 14336, "intermediate": 1024}),
    ],
)
def test_one_token_fills_the_gpu(name, shape):
    builds = builds_of(name, shapes=[shape], dtypes=[torch.bfloat16])
    assert builds[0].launches[0].fill > 0.95


def test_quantize_has_no_division_for_each_element():
    with emulate("h100"), mock.patch.object(Gpu, "launch", autospec=True) as launch:
        kernels.quantize_fp8(torch.ones(2, 4096, device="cuda"))
        _, kernel, _, *args = launch.call_args.args
        ptx = kernel.warmup(*args, grid=(1,), **launch.call_args.kwargs).asm["ptx"]
    assert 1 <= ptx.count("div.rn.f32") <= 2


@pytest.mark.exhaustive
@every_op
@every_target
def test_every_real_shape_dtype_and_format_is_within_budget(name, target):
    dtypes = ["bfloat16", "float16", "float32"]
    assert_within_budget(name, target, traffic=name not in UNCOUNTED, dtypes=dtypes)


def binaries(name, arguments):
    """Those that the call launches, and those that it builds for later."""
    found = set()
    with cross_compile("sm_90"):
        build = triton.JITFunction.run

        def noting(*args, **kwargs):
            binary = build(*args, **kwargs)
            found.add(binary.hash)
            return binary

        with mock.patch.object(triton.JITFunction, "run", noting):
            OPS[name].kernels["triton"].function(**OPS[name].bind(**arguments))
    return found


@pytest.mark.sampled("softmax|rope|quantize")
@every_op
def test_a_new_token_count_does_not_recompile(name):
    shape = get_benchmark_shapes("opstrata", name)[0]
    lengths = {
        "paged_attention": ["context"],
        "varlen_attention": ["context", "decodes"],
        "get_token_bin_counts_and_mask": ["length"],
        "apply_penalties": ["prompt", "output"],
    }.get(name, [])
    if name == "scaled_mm":  # So narrow that decode splits K.
        shape = {**shape, "intermediate": 1024}
    for signature in OPS[name].kernels["triton"].formats[: 4 if name == "scaled_mm" else 1]:
        inputs = get_input_generator(
            "opstrata", name, torch.bfloat16, {}, format_signature=signature, device="meta"
        )
        first = binaries(name, inputs.generate(**shape))
        assert first
        for count in (2, 16, 17, 1, 256, 4099):
            for key in ("tokens", *lengths):
                later = binaries(name, inputs.generate(**{**shape, key: count}))
                assert later <= first, (key, count)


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
        ("varlen_attention", {"kv_heads": 1, "head_size": 1, "sinks": True}, {"soft_cap": 5.0}),
        ("varlen_attention", {"query_heads": 130, "kv_heads": 1, "head_size": 256}, {"window": 1}),
        ("route_experts", {"experts": 1, "top_k": 1, "bias": True}, {"scoring": "sigmoid"}),
        ("route_experts", {"experts": 2048}, {"renormalize": False}),
        ("fused_moe", {"hidden": 1, "experts": 1, "top_k": 1, "expert_width": 1}, {}),
        ("sample", {"vocab": 1}, {}),
        ("apply_penalties", {"vocab": 1, "prompt": 0, "output": 0}, {}),
        ("get_token_bin_counts_and_mask", {"vocab": 1, "length": 0}, {}),
    ],
    ids=str,
)
def test_odd_sizes_and_options_that_the_emulator_takes_also_build(name, shape, options, target):
    inputs = get_input_generator("opstrata", name, torch.float16, {}, device="meta")
    arguments = inputs.generate(**{**get_benchmark_shapes("opstrata", name)[0], **shape})
    with cross_compile(target) as launches:
        OPS[name].kernels["triton"].function(**OPS[name].bind(**{**arguments, **options}))
    assert {launch.over_limit for launch in launches} == {None}
