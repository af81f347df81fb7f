"""The Triton kernels where `verify` does not go: wild indices, and each path of each launcher.

They run on the GPU if there is one, and always on the emulator, which checks every address.
"""

import contextlib
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata import kernels
from opstrata.core import Op
from opstrata.emulator.internal import cross_compile, emulating, reporting, view_on_gpu
from opstrata.platforms import Platform, get_platform, use_platform
from opstrata.signatures import get_input_generator, get_standard_shapes
from opstrata.verify._checks.one_call import check_call

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
ROW_WISE = [name for name, op in OPS.items() if "x" in op.signature.parameters]
ROW_WISE.remove("fused_moe")
# The last two would be in range if they were cut to 32 bits, or multiplied by a stride in 64.
WILD = [-1, -7, 10**6, 2**31, -(2**63), 2**32 + 1, 2**62 + 1]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def lent(arguments):
    """The same memory, on the emulated GPU."""
    return tree_map_only(torch.Tensor, lambda tensor: view_on_gpu(tensor, 0), arguments)


def generator(name, dtype=torch.float32, device="cpu"):
    return get_input_generator("opstrata", name, dtype, {}, device=device)


def example(name, dtype=torch.float32, **shape):
    shape = {**get_standard_shapes("opstrata", name)[0], **shape}
    return OPS[name].bind(**generator(name, dtype).generate(**shape))


def on_the_host(results):
    return [tensor.cpu().float() for tensor in tree_leaves(results) if tensor is not None]


def run_triton_kernel(op, arguments, device, platform="h100"):
    """Its results, and then the arguments that it mutates. A CPU emulates the platform."""
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)
    with emulating(platform) if device == "cpu" else contextlib.nullcontext():
        if reason := op.kernels["triton"].platform.rejects(get_platform("cuda")):
            pytest.skip(reason)
        on_gpu = lent(arguments) if device == "cpu" else arguments
        with reporting(on_gpu, writable=op.mutates_args), op.use("triton"):
            found = [op(**on_gpu), *(on_gpu[key] for key in op.mutates_args)]
        return on_the_host(found)


def assert_matches_reference(name, arguments, device, platform="h100", **tolerance):
    op = OPS[name]
    theirs = tree_map_only(torch.Tensor, torch.clone, arguments)
    expected = on_the_host([op.reference(**theirs), *(theirs[key] for key in op.mutates_args)])
    found = run_triton_kernel(op, arguments, device, platform)
    tolerance = {"rtol": 1e-5, "atol": 1e-5, **tolerance}
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)


@pytest.mark.sampled(14)
@pytest.mark.parametrize(
    ("name", "key", "size"),
    [
        ("rope", "positions", 40),
        ("write_kv_cache", "slots", 3 * 16),
        ("write_fp8_kv_cache", "slots", 3 * 16),
        ("fused_moe", "ids", 4),
        ("sample", "top_k", 400),
        ("paged_attention", "page_table", 9 * 5 + 1),
        ("paged_attention", "seq_lens", 5 * 16 + 1),
        ("get_token_bin_counts_and_mask", "tokens", 101),
        ("apply_penalties", "prompt_tokens", 101),
        ("apply_penalties", "output_tokens", 101),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_an_index_out_of_range_stays_in_bounds_and_gives_the_references_result(
    name, key, size, dtype, device
):
    arguments, limits = example(name, tokens=9), torch.iinfo(dtype)
    indices = arguments[key] = arguments[key].to(dtype)
    wild = torch.tensor([size, *WILD]).clamp(limits.min, limits.max)
    indices.view(9, -1)[:8, 0] = wild
    if key == "seq_lens":  # These sequences now reach slots that were unused.
        arguments["key_cache"].nan_to_num_(1.0)
        arguments["value_cache"].nan_to_num_(2.0)
    assert_matches_reference(name, arguments, device)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("key", ["page_table", "query_starts", "seq_lens"])
@pytest.mark.parametrize("seed", range(4))
def test_varlen_attention_takes_any_indices_as_its_reference_does(key, seed, device):
    arguments = example("varlen_attention", tokens=40, decodes=5, sinks=seed % 2 == 1)
    for role in ("key_cache", "value_cache"):
        arguments[role].nan_to_num_(1.0)
    choices = torch.tensor([*WILD, *range(0, 44, 3)])
    drawn = torch.randint(len(choices), (3,), generator=torch.Generator().manual_seed(seed))
    indices = arguments[key] = arguments[key].long()
    indices.view(len(indices), -1)[[0, 3, -1], 0] = choices[drawn]
    assert_matches_reference("varlen_attention", arguments, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_sample_takes_the_references_token_among_ties_and_odd_settings(dtype, device):
    arguments = example("sample", dtype, tokens=70, vocab=5000)
    logits = arguments["logits"]
    logits[:14] = logits[:14].round()
    logits[14:21] *= 1e-6
    logits[21, 7], logits[22, 9], logits[23] = math.inf, math.nan, -math.inf
    arguments["top_p"][28:35], arguments["min_p"][35:42] = 0.0, 3.0
    arguments["uniform"][42:49] = 0.0
    assert_matches_reference("sample", arguments, device)


@pytest.mark.parametrize(
    ("temperature", "scale"), [(3e38, 1e37), (math.inf, 1e37), (1e-42, 1e-42), (1e-30, 1e-30)]
)
def test_sample_is_right_at_any_temperature(temperature, scale, device):
    arguments = example("sample", tokens=12, vocab=5000)
    arguments["logits"] = (arguments["logits"] * scale).clamp(max=0)
    arguments["logits"][:, ::2] = torch.finfo(torch.float32).min
    arguments["logits"][:, ::3] = -math.inf
    arguments["temperature"][:] = temperature
    assert_matches_reference("sample", arguments, device)


def test_fused_moe_groups_more_pairs_than_it_scans_in_a_step(device):
    sizes = {"experts": 5, "top_k": 3, "hidden": 16, "expert_width": 16}
    arguments = example("fused_moe", tokens=3000, **sizes)
    arguments["ids"][::7, 1] = -1
    assert_matches_reference("fused_moe", arguments, device)


def periodic(logits):
    """The kernel's even subset sees only low logits, and so guesses wrongly."""
    return logits - 30 * (torch.arange(logits.shape[1]) // 8 % 5 == 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        periodic,
        lambda logits: -periodic(logits),
        lambda logits: logits.sign(),
        lambda logits: logits.clamp(max=0) * (logits < -8),
        lambda logits: logits.sort().values,
        lambda logits: logits.where(logits > 9, -math.inf),
        lambda logits: logits / 1000 - 7,
    ],
    ids=["low subset", "high subset", "two values", "zeros", "sorted", "masked", "narrow"],
)
def test_sample_is_right_where_its_guess_misses_or_its_range_overflows(change, dtype, device):
    arguments = example("sample", dtype, tokens=12, vocab=5000)
    arguments["logits"] = change(arguments["logits"]).to(dtype)
    arguments["temperature"][:], arguments["min_p"][:] = 1.3, 0.0
    arguments["top_k"] = torch.tensor([0, 40, 1500, 4999]).repeat(3)
    arguments["top_p"] = torch.tensor([1.0, 0.31, 0.97]).repeat_interleave(4)
    assert_matches_reference("sample", arguments, device)


@pytest.mark.parametrize("name", ["paged_attention", "varlen_attention"])
def test_a_sequence_too_short_to_split_is_right_beside_ones_that_are_split(name, device):
    shape = {"decodes": 2, "idle": 0} if name == "varlen_attention" else {"shortest": None}
    arguments = example(name, tokens=3, context=700, **shape)
    arguments["seq_lens"][:2] = torch.tensor([5, 0])
    assert_matches_reference(name, arguments, device)


@pytest.mark.parametrize("name", ["quantize_fp8", "scaled_mm", "write_fp8_kv_cache"])
def test_the_fp8_ops_serve_an_mi300x(name):
    for platform in ("h100", "mi300x"):  # The generator gives each its own kind of fp8.
        with use_platform(platform):
            arguments = example(name, torch.bfloat16)
        with use_platform("mi300x"):
            assert OPS[name].explain(**arguments).selected == "triton"
        assert_matches_reference(name, arguments, "cpu", "mi300x", rtol=1e-2)


@pytest.mark.parametrize("head_size", [64, 128])
def test_varlen_attention_skips_missing_pages_on_an_mi300x_too(head_size):
    arguments = example("varlen_attention", torch.float32, context=150, head_size=head_size)
    arguments["page_table"][:, [1, 7]] = -1  # The second holds the last key of a step.
    assert_matches_reference("varlen_attention", arguments, "cpu", "mi300x")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.sampled("rms_norm|rope|write_kv|penalties")
@pytest.mark.parametrize("name", OPS)
def test_a_launcher_only_allocates_so_it_neither_copies_nor_waits_for_the_gpu(name):
    def strided(tensor):
        wider = torch.empty(*tensor.shape, 2, dtype=tensor.dtype, device="meta")
        return wider[..., 1]

    arguments = tree_map_only(torch.Tensor, strided, example(name, torch.float16))
    with cross_compile("sm_90") as launches, Operators() as seen:
        OPS[name].kernels["triton"].function(**arguments)
    assert launches
    assert seen.names <= {"empty_like", "new_empty"}


@pytest.mark.parametrize("name", ROW_WISE)
@pytest.mark.parametrize("order", [(), (2, 0, 3, 1)], ids=["one row", "four leading dimensions"])
def test_rows_are_found_at_any_rank_and_strides(name, order, device):
    sizes = (2, 3, 1, 4)[: len(order)]
    arguments = example(name, tokens=math.prod(sizes))
    for key in arguments.keys() & {"x", "residual"}:
        arguments[key] = arguments[key].view(*sizes, -1).permute(*order, -1)
    if "residual" in arguments:
        arguments["residual"] = arguments["residual"].contiguous()
    assert_matches_reference(name, arguments, device)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("rms_norm", {"tokens": 2, "hidden": 16385}),
        ("fused_add_rms_norm", {"tokens": 2, "hidden": 40000}),
        ("quantize_fp8", {"tokens": 2, "hidden": 70001}),
        ("quantize_fp8", {"tokens": 1, "hidden": 70001, "group_size": 40000}),
        ("rope", {"query_heads": 130, "head_size": 128}),
        ("rope", {"tokens": 1, "query_heads": 1, "kv_heads": 1, "head_size": 8300, "rotary": 8200}),
        ("write_kv_cache", {"head_size": 2100, "page_size": 2}),
        ("paged_attention", {"query_heads": 34, "kv_heads": 2, "head_size": 200}),
        ("paged_attention", {"tokens": 1, "query_heads": 1, "kv_heads": 1, "context": 4500}),
        ("paged_attention", {"context": 0}),
        ("varlen_attention", {"query_heads": 70, "kv_heads": 1, "head_size": 200}),
        ("varlen_attention", {"tokens": 300, "decodes": 290, "head_size": 8}),
        ("route_experts", {"experts": 600, "top_k": 33}),
        ("fused_moe", {"tokens": 600, "hidden": 8, "expert_width": 8}),
        ("fused_moe", {"expert_width": 0}),
        ("scaled_mm", {"tokens": 1160, "hidden": 16, "intermediate": 130}),
        ("scaled_mm", {"hidden": 0}),
        ("apply_penalties", {"prompt": 0, "output": 0}),
        ("get_token_bin_counts_and_mask", {"length": 0}),
    ],
    ids=str,
)
def test_sizes_past_one_tile_and_empty_ones(name, shape, device):
    tolerance = {"rtol": 2e-3, "atol": 2e-3} if name == "scaled_mm" else {}
    assert_matches_reference(name, example(name, **shape), device, **tolerance)


@pytest.mark.parametrize("multiprocessors", [1, 8, 132], ids=["whole", "two splits", "seven"])
def test_wide_softmax_survives_stretches_of_minus_infinity(multiprocessors, device):
    arguments = {**example("softmax", tokens=4, vocab=50257), "temperature": 0.5}
    x = arguments["x"]
    x[0, :40000] = x[1, 100:] = x[2] = -math.inf
    x[3] -= 1000
    platform = Platform("cuda", multiprocessors=multiprocessors)
    assert_matches_reference("softmax", arguments, device, platform, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantize_shows_infinity_and_nan_as_the_reference_does(dtype, device):
    arguments = example("quantize_fp8", dtype, group_size=64)
    arguments["x"][:3, 70] = torch.tensor([math.nan, -math.inf, torch.finfo(dtype).max])
    arguments["x"][3] = 0
    assert_matches_reference("quantize_fp8", arguments, device, rtol=0, atol=0)


def test_attention_declines_a_head_too_large_for_its_tile():
    with use_platform("h100"):
        explanation = kernels.paged_attention.explain(**example("paged_attention", head_size=512))
    assert explanation.selected == "reference"
    assert "at most 256" in explanation.reasons["triton"]


@pytest.mark.parametrize(
    ("change", "selected"),
    [
        ({}, "torch"),
        ({"b": lambda b: b.contiguous()}, "triton"),
        ({"a": lambda a: a[:, :100], "b": lambda b: b[:100]}, "triton"),
        ({"b_scale": lambda scale: scale[:, :1]}, "triton"),
        ({"a_scale": lambda scale: scale.as_strided(scale.shape, (1, 3))}, "triton"),
        ({"bias": lambda bias: bias.float()}, "triton"),
        ({"a": lambda a: a.to(torch.float8_e5m2)}, "reference"),
    ],
    ids=["dense", "row-major b", "K=100", "mixed scales", "odd stride", "float32 bias", "e5m2"],
)
def test_scaled_mm_selects_torchs_own_product_where_it_applies(change, selected):
    arguments = example("scaled_mm", torch.bfloat16)
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
    arguments.update({key: changed(arguments[key]) for key, changed in change.items()})
    with use_platform("h100"):
        assert kernels.scaled_mm.explain(**arguments).selected == selected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_exact_gelu_is_right_for_every_gate_in_half_precision(dtype, device):
    gates = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    x = torch.stack([gates, torch.ones_like(gates)]).view(1, -1)
    (result,) = run_triton_kernel(kernels.gelu_and_mul, {"x": x}, device)
    found = result[0].double()
    exact = gates.double() * torch.special.ndtr(gates.double())
    half_a_step = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(found, exact, rtol=1.002 * half_a_step, atol=1e-7, equal_nan=True)


@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["rms_norm", "fused_add_rms_norm", "silu_and_mul", "gelu_and_mul", "rope", "softmax"]
)
def test_ligers_kernels_are_offered_for_the_same_job(name):
    pytest.importorskip("liger_kernel")
    arguments = example(name)
    if "approximate" in arguments:
        arguments["approximate"] = "tanh"
    assert not generator(name).peers(arguments)
    with emulating("h100"):
        arguments = lent(arguments)
        (peer,) = generator(name, device="cuda").peers(arguments).values()
        assert check_call(OPS[name], peer, arguments) is None
