"""What every op of the catalogue promises, on its generator's inputs."""

import contextlib
import inspect
import math
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata import kernels
from opstrata.core import Op, inline_references
from opstrata.signatures import get_benchmark_shapes, get_input_generator, get_standard_shapes

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
MODEL_KEYS = {"tokens", "hidden", "intermediate", "query_heads", "kv_heads", "head_size", "vocab"}
MODEL_KEYS |= {"experts", "top_k", "expert_width"}
every_op = pytest.mark.parametrize("name", OPS)


def generator(name, dtype=torch.float32, device="cpu", **options):
    return get_input_generator("opstrata", name, dtype, {}, device=device, **options)


def example(name, dtype=torch.float32, device="cpu", seed=42, **shape):
    shape = {**get_standard_shapes("opstrata", name)[0], **shape}
    return OPS[name].bind(**generator(name, dtype, device, seed=seed).generate(**shape))


def tensors(arguments):
    return {key: value for key, value in arguments.items() if torch.is_tensor(value)}


def outcome(name, function, arguments):
    """A call's results and mutated arguments, leaving `arguments` as they were."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    found = tree_leaves([function(**arguments), *(arguments[m] for m in OPS[name].mutates_args)])
    return [tensor for tensor in found if tensor is not None]


def test_importing_registers_the_catalogue_without_triton_or_a_compiler():
    heavy = {"triton", "transformers", "torch._dynamo", "torch._inductor"}
    script = (
        "import sys, torch, opstrata.kernels\n"
        "print(torch.ops.opstrata.softmax(torch.ones(2)).tolist(), torch.cuda.is_initialized(),"
        f" sorted({heavy} & sys.modules.keys()))"
    )
    found = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert found.stdout == "[0.5, 0.5] False []\n"


def bad_calls(name, device):
    """Each has one argument of the wrong dtype, rank or device, or one that is too long."""
    good = example(name, torch.float16, device)
    first = "query" if name == "rope" else next(iter(good))
    for key, tensor in tensors(good).items():
        wrong = [tensor.to(torch.int8), tensor.flatten()[0] if key == "x" else tensor[None, None]]
        if key != first:
            wrong.append(torch.empty_like(tensor, device="meta" if device == "cpu" else "cpu"))
            dim, sized = -1 if "cache" in key or key == "gate_up" else 0, torch.atleast_1d(tensor)
            if (name, key) != ("varlen_attention", "seq_lens"):  # That is what sets the batch.
                wrong.append(torch.cat([sized, sized.narrow(dim, 0, 1)], dim))
        for value in wrong:
            yield key, {**good, key: value}
    for key, values in BAD_OPTIONS.items():
        if key in good and not torch.is_tensor(good[key]):
            yield from ((key, {**good, key: value}) for value in values)
    for key, make in BAD_SIZES.get(name, ()):
        yield key, {**good, key: make(good[key])}


BAD_OPTIONS = {
    "eps": [-1e-6, math.nan],
    "weight_offset": [math.inf],
    "approximate": ["Tanh"],
    "temperature": [0.0, -1.0, math.nan],
    "group_size": [0, -128],
    "out_dtype": [torch.int32, torch.float8_e4m3fn],
    "scale": [math.nan],
    "window": [0, -1],
    "soft_cap": [0.0, math.inf],
    "vocab_size": [0],
    "num_seqs": [2],
    "top_k": [0, 65],
    "scoring": ["relu"],
}
BAD_SIZES = {
    "silu_and_mul": [("x", lambda x: x[:, 1:])],
    "quantize_fp8": [("x", lambda x: x[:, :0])],
    "rope": [("cos_sin_cache", lambda x: x.repeat(1, 2)), ("cos_sin_cache", lambda x: x[:0])],
    "scaled_mm": [("b_scale", lambda x: x.T), ("b_scale", lambda x: x.new_ones(3, 2))],
    "paged_attention": [
        ("key_cache", lambda x: x.repeat(1, 1, 2, 1)),
        ("value_cache", lambda x: x[1:]),
    ],
    "varlen_attention": [
        ("key_scale", lambda _: torch.ones(())),
        ("sinks", lambda _: torch.ones(1)),
    ],
    "fused_moe": [("gate_up", lambda x: x[:, 1:])],
    "sample": [("logits", lambda x: x[:, :0])],
    "apply_penalties": [("logits", lambda x: x[:, :0])],
}


@every_op
@pytest.mark.parametrize("route", ["op", "fake", "gpu kernels"])
def test_bad_input_is_refused_by_name_before_anything_runs(name, route):
    op = OPS[name]
    functions = [op]
    if route == "gpu kernels":  # With no GPU, any other error would come from a launch.
        functions = [op.kernels[k].function for k in ("triton", "torch") if k in op.kernels]
        pytest.importorskip("triton")
    for key, arguments in bad_calls(name, "meta" if route == "fake" else "cpu"):
        for function in functions:
            with pytest.raises(ValueError, match=f"^opstrata::{name}: {key} must "):
                function(**arguments)


@pytest.mark.sampled(4)
@every_op
def test_bad_input_is_refused_by_name_under_compile(name):
    *_, (key, arguments) = bad_calls(name, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(lambda given: OPS[name](**given), fullgraph=True, backend="eager")
    with pytest.raises((ValueError, RuntimeError), match=f"opstrata::{name}: {key} must "):
        compiled(arguments)


@pytest.mark.sampled(6)
@every_op
@pytest.mark.parametrize("inline", [False, True], ids=["opaque", "inlined"])
def test_a_new_token_count_does_not_recompile(name, inline):
    torch.compiler.reset()
    counter = CompileCounter()
    call = torch.compile(lambda **given: OPS[name](**given), fullgraph=True, backend=counter)
    # The first call is static, and the second marks the sizes that changed as dynamic.
    for tokens in (5, 19, 7, 33):
        arguments = example(name, tokens=tokens)
        with inline_references(OPS[name]) if inline else contextlib.nullcontext():
            found = outcome(name, call, arguments)
        torch.testing.assert_close(found, outcome(name, OPS[name], arguments), rtol=0, atol=0)
    assert counter.frame_count == 2


@every_op
def test_no_tokens_give_empty_results(name):
    result = OPS[name](**example(name, tokens=0))
    expected = tree_leaves(OPS[name](**example(name, tokens=2)))
    shapes = [None if t is None else (0, *t.shape[1:]) for t in expected]
    assert [None if t is None else t.shape for t in tree_leaves(result)] == shapes


@every_op
def test_autocast_changes_no_result(name):
    arguments = example(name)
    with torch.autocast("cpu", torch.bfloat16):
        found = outcome(name, OPS[name], arguments)
    torch.testing.assert_close(found, outcome(name, OPS[name], arguments), rtol=0, atol=0)


NO_GRADIENT = {"quantize_fp8", "get_token_bin_counts_and_mask", "sample"}
NO_GRADIENT |= {"write_kv_cache", "write_fp8_kv_cache"}


@pytest.mark.parametrize("name", sorted(OPS.keys() - NO_GRADIENT))
def test_gradients_match_finite_differences_in_float64(name):
    arguments = example(name)
    if name == "scaled_mm":
        arguments["out_dtype"] = torch.float64
    wide = {
        k: v.double().requires_grad_()
        for k, v in tensors(arguments).items()
        if v.dtype == torch.float32
    }

    def call(*values):
        return OPS[name](**{**arguments, **dict(zip(wide, values, strict=True))})

    # A step of 1e-6 would be lost in rounding if any part were computed in float32.
    assert torch.autograd.gradcheck(call, tuple(wide.values()), fast_mode=True)


@every_op
def test_a_seed_fixes_the_inputs_and_the_global_seed_is_left_alone(name):
    state = torch.get_rng_state()
    first, again, other = (tensors(example(name, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first, again, rtol=0, atol=0, equal_nan=True)
    assert not all(
        torch.equal(first[key].float().nan_to_num(), other[key].float().nan_to_num())
        for key in first
    )


@every_op
def test_generators_make_each_format_that_a_kernel_claims(name):
    for signature in OPS[name].kernels["triton"].formats:
        for shape in get_standard_shapes("opstrata", name):
            arguments = generator(name, format_signature=signature).generate(**shape)
            assert signature.rejects(arguments) is None


@every_op
def test_a_models_sizes_are_all_that_a_generator_needs(name):
    parameters = inspect.signature(generator(name).generate).parameters.values()
    assert {p.name for p in parameters if p.default is p.empty} <= MODEL_KEYS


@every_op
def test_real_shapes_cost_each_input_read_and_each_result_written_once(name):
    inputs = generator(name, torch.bfloat16, "meta")
    shape = max(get_benchmark_shapes("opstrata", name), key=lambda shape: shape["tokens"])
    arguments = inputs.generate(**shape)
    moved = [v for k, v in tensors(arguments).items() if k not in OPS[name].mutates_args]
    moved += outcome(name, OPS[name], arguments)
    # The generators' caches have a page or two that the call does not touch.
    whole = sum(tensor.numel() * tensor.element_size() for tensor in moved)
    assert 0.998 * whole <= inputs.cost(arguments).bytes <= whole


def test_costs_count_only_the_tokens_that_a_call_touches():
    inputs, sizes = generator("paged_attention"), {"query_heads": 4, "kv_heads": 2, "head_size": 8}
    cost = inputs.cost({**inputs.generate(2, **sizes, context=40, shortest=3), "window": 20})
    tokens, pages = 20 + 3, 2 + 1
    assert cost.bytes == 4 * (2 * tokens * 2 * 8 + 2 * 2 * 4 * 8 + pages + 2)
    assert cost.operations == 2 * 2 * tokens * 4 * 8
    inputs = generator("write_kv_cache")
    assert inputs.cost(inputs.generate(5, 2, 8, padding=2)).bytes == 5 * 8 + 4 * 3 * 2 * 8 * 4


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(
            (name, {})
            for name in (
                "rms_norm",
                "fused_add_rms_norm",
                "silu_and_mul",
                "gelu_and_mul",
                "softmax",
            )
        ),
        ("write_kv_cache", {"padding": 0}),
        ("write_fp8_kv_cache", {"padding": 0}),
        ("varlen_attention", {}),
        ("varlen_attention", {"context": 0}),
        ("route_experts", {}),
        ("fused_moe", {}),
        ("sample", {"tokens": 70}),
        ("paged_attention", {"shortest": None}),
    ],
)
def test_baselines_do_the_same_job(name, shape):
    arguments = example(name, **shape)
    (baseline,) = generator(name).baselines(arguments).values()
    found, expected = (outcome(name, f, arguments) for f in (baseline, OPS[name]))
    torch.testing.assert_close(found, expected)


def replayed(name, **shape):
    arguments = example(name, **shape)
    for tensor in tensors(arguments).values():
        values = generator(name).randn(*tensor.shape)
        tensor.copy_(values if tensor.is_floating_point() else values * 0)
    generator(name).make_valid(arguments)
    return arguments


def test_a_replayed_call_gets_distinct_indices_that_are_in_range():
    for name, key, size in [
        ("rope", "positions", 40),
        ("write_kv_cache", "slots", 3 * 16),
        ("paged_attention", "page_table", 3 * 5 + 1),
    ]:
        indices = replayed(name)[key].flatten().tolist()
        assert len(set(indices) & set(range(size))) == len(indices)
    assert replayed("paged_attention")["seq_lens"].tolist() == [5 * 16] * 3


def test_a_replayed_call_gets_positive_scales_and_varied_ids():
    product, penalties = replayed("scaled_mm"), replayed("apply_penalties")
    for factor in (product["a_scale"], product["b_scale"], penalties["repetition"]):
        assert (factor > 0).all()
    for ids in (penalties["output_tokens"], replayed("get_token_bin_counts_and_mask")["tokens"]):
        assert len(ids.unique()) > 10
