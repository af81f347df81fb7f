"""The catalogue's tables of launch settings, and the counts and estimates that it meets."""

import json
from functools import partial

import pytest
import torch

from opstrata import kernels
from opstrata.core import Op, load_profile
from opstrata.emulator import emulate
from opstrata.emulator.internal import cross_compile, estimating, reporting
from opstrata.harness.nesting import tensors_of
from opstrata.kernels.internal import tables_used
from opstrata.platforms import get_platform
from opstrata.platforms.internal import NAMED
from opstrata.signatures import get_input_generator
from opstrata.verify._checks.one_call import check_call

OPS = {name: op for name, op in vars(kernels).items() if isinstance(op, Op)}
HEADS = {"query_heads": 32, "kv_heads": 8, "head_size": 128}
SMALL_HEADS = {"query_heads": 6, "kv_heads": 2, "tokens": 70, "context": 300}
MIXTURE = {"hidden": 200, "experts": 3, "top_k": 2, "expert_width": 300}
PRODUCT = {"hidden": 400, "intermediate": 272}
# Between them they read every table that has a choice, with ragged ends and several tiles.
CALLS = [
    ("rms_norm", {"tokens": 19, "hidden": 600}),
    ("silu_and_mul", {"tokens": 19, "intermediate": 2100}),
    ("quantize_fp8", {"tokens": 19, "hidden": 600, "group_size": 128}),
    ("write_kv_cache", {"tokens": 39, "kv_heads": 3, "head_size": 80}),
    ("softmax", {"tokens": 19, "vocab": 600}),
    ("softmax", {"tokens": 150, "vocab": 50001}),
    ("sample", {"tokens": 7, "vocab": 70001}),
    *(("paged_attention", {**SMALL_HEADS, "tokens": 3, "head_size": size}) for size in (64, 128)),
    *(("varlen_attention", {**SMALL_HEADS, "decodes": 2, "head_size": size}) for size in (64, 128)),
    *(("scaled_mm", {"tokens": tokens, **PRODUCT}) for tokens in (70, 300)),
    *(("fused_moe", {"tokens": tokens, **MIXTURE}) for tokens in (9, 90, 300)),
]


def inputs_of(name, signature=None, dtype=torch.bfloat16):
    return get_input_generator(
        "opstrata", name, dtype, {}, format_signature=signature, device="cuda"
    )


def each_choice(name, arguments):
    """Runs the body of a loop under each row of each table that the call reads."""
    with tables_used() as tables:
        OPS[name].kernels["triton"].function(**arguments)
    assert tables
    for table in tables:
        for row in table.choices(get_platform()):
            with table.using(row):
                yield table.name, row


@pytest.mark.sampled("rms_norm")
@pytest.mark.parametrize(("name", "shape"), CALLS, ids=str)
def test_every_row_that_tune_may_choose_is_right(name, shape):
    kernel = OPS[name].kernels["triton"]
    with emulate("h100"):
        for signature in kernel.formats if name == "scaled_mm" else [None]:
            arguments = OPS[name].bind(**inputs_of(name, signature).generate(**shape))
            if kernel.rejects(arguments, get_platform()) is None:
                for choice in each_choice(name, arguments):
                    assert check_call(OPS[name], kernel.function, arguments) is None, choice


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "shape"), CALLS[:-2], ids=str)
def test_every_row_that_tune_may_choose_fits_an_h100(name, shape):
    arguments = OPS[name].bind(
        **get_input_generator("opstrata", name, torch.bfloat16, {}, device="meta").generate(**shape)
    )
    with cross_compile("sm_90") as launches:
        for _ in each_choice(name, arguments):
            OPS[name].kernels["triton"].function(**arguments)
    assert {launch.over_limit for launch in launches} == {None}


@pytest.fixture
def profile(tmp_path):
    def load(settings, hardware="NVIDIA H100"):
        header = {"format": "opstrata.profile", "version": 1, "rules": []}
        contents = {"hardware": {"kind": "cuda", "name": hardware}, "launch_settings": settings}
        (tmp_path / "profile.json").write_text(json.dumps(header | contents))
        load_profile(tmp_path / "profile.json")

    yield load
    load_profile(None)


def test_a_profile_changes_even_a_replayed_launch_but_only_to_a_known_row_on_its_own_gpu(profile):
    larger = {"norm": {"least_tile": 4096, "per_warp": 512}}
    with emulate("h100") as gpu:
        arguments = inputs_of("rms_norm").generate(tokens=64, hidden=512)

        def programs():
            for _ in range(3):
                OPS["rms_norm"](**arguments)
            return gpu.launches[-1].grid[0]

        assert programs() == 16
        profile(larger)
        assert programs() == 8
        with pytest.warns(UserWarning, match="was measured on NVIDIA B200"):
            profile(larger, "NVIDIA B200")
        assert programs() == 16
        profile({"norm": {"least_tile": 3, "per_warp": 0}})
        with pytest.warns(UserWarning, match="settings for norm that this release lacks"):
            assert programs() == 16
        with pytest.raises(ValueError, match="'launch_settings' cannot be"):
            profile([1])


def bytes_over_minimum(name, arguments, inputs):
    with reporting(tensors_of(arguments), counts_bytes=True) as session:
        OPS[name].kernels["triton"].function(**arguments)
    return session.bytes_moved / inputs.cost(arguments).bytes


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("vocab", [32000, 128256, 151936])
@pytest.mark.parametrize("spread", [0.1, 1, 5])
def test_sample_moves_at_most_four_times_its_minimum(dtype, vocab, spread):
    with emulate("h100"):
        inputs = inputs_of("sample", dtype=dtype)
        made = inputs.generate(tokens=7, vocab=vocab)
        made["logits"] *= spread / 3
        for row in range(7):
            arguments = {key: value[row : row + 1] for key, value in made.items()}
            assert 1 <= bytes_over_minimum("sample", arguments, inputs) <= 4, row


@pytest.mark.sampled(2)
@pytest.mark.parametrize("unused", [0, 4096], ids=["a table that fits", "a long table"])
@pytest.mark.parametrize(("tokens", "context"), [(1, 40), (1, 4096), (8, 300), (32, 0), (64, 2048)])
def test_split_attention_moves_at_most_twice_its_minimum(tokens, context, unused):
    with emulate("h100"):
        inputs = inputs_of("varlen_attention")
        made = inputs.generate(tokens=tokens, context=context, **HEADS)
        made["page_table"] = torch.nn.functional.pad(made["page_table"], (0, unused))
        arguments = OPS["varlen_attention"].bind(**made)
        assert 1 <= bytes_over_minimum("varlen_attention", arguments, inputs) <= 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("tokens", [512, 8192])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("fused_add_rms_norm", {"hidden": 4096}),
        ("gelu_and_mul", {"intermediate": 14336}),
        ("rope", HEADS),
        ("write_kv_cache", {"kv_heads": 8, "head_size": 128}),
    ],
    ids=str,
)
@pytest.mark.parametrize("gpu_name", ["a100", "h100", "b200"])
def test_a_memory_bound_op_is_estimated_near_a_copy(gpu_name, name, sizes, tokens):
    with estimating(NAMED[gpu_name]) as gpu:
        inputs = inputs_of(name)
        arguments = gpu.made(partial(inputs.generate, tokens=tokens, **sizes))
        source = torch.empty(inputs.cost(arguments).bytes // 2, dtype=torch.uint8, device="cuda")
        ratio = gpu.estimate(partial(OPS[name], **arguments)).us / gpu.estimate(source.clone).us
    assert 0.85 < ratio <= 1.1


def test_rope_with_the_few_heads_of_a_shard_is_not_bound_by_starting_its_programs():
    sizes = {"tokens": 8192, "query_heads": 4, "kv_heads": 1, "head_size": 128}
    with estimating(NAMED["h100"]) as gpu:
        arguments = gpu.made(partial(inputs_of("rope").generate, **sizes))
        (step,) = gpu.estimate(partial(OPS["rope"], **arguments)).steps
    assert step.bound == "memory"
