"""`--model` against the weights of transformers' own models, built on the meta device."""

import json
import re

import pytest
import torch

from opstrata.bench._workloads.model import model_sizes
from opstrata.bench._workloads.plan import Request, make_plan
from opstrata.harness.lookup import find_ops

transformers = pytest.importorskip("transformers")

HEADS = ("query_heads", "kv_heads", "head_size")
EXPERTS = ("experts", "top_k", "expert_width")
TWO_LAYERS = {"num_hidden_layers": 2}
COMMON = (
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite glm4 smollm3 gpt2 "
    "gptj gpt_neox falcon opt bloom stablelm lfm2 mixtral qwen2_moe qwen3_moe gpt_oss "
    "deepseek_v3 llama4_text qwen3_5_text gemma4_text jamba"
)
OTHERS = (
    "afmoe apertus arcee aria_text bart codegen cohere cohere2 cohere2_moe ernie4_5 "
    "ernie4_5_moe exaone4 exaone_moe falcon_h1 gemma3n_text glm glm4_moe_lite gpt_bigcode "
    "granitemoe helium longcat_flash minimax_m2 ministral3 "
    "olmo olmo3 olmoe persimmon phimoe qwen3_5_moe_text qwen3_next recurrent_gemma "
    "seed_oss starcoder2"
)
MODELS = [
    *((name, {}) for name in COMMON.split()),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("glm4_moe", {"head_dim": 128}),
    ("lfm2_moe", {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}),
    ("granitemoehybrid", {**TWO_LAYERS, "num_local_experts": 0, "layer_types": ["attention"] * 2}),
    ("laguna", {**TWO_LAYERS, "layer_types": ["full_attention", "sliding_attention"]}),
    ("qwen3_moe", {"mlp_only_layers": [0]}),
    ("lfm2", {"block_auto_adjust_ff_dim": False}),
    ("lfm2", {"intermediate_size": 6656, "block_ffn_dim_multiplier": 1.3}),
    *(pytest.param(name, {}, marks=pytest.mark.exhaustive) for name in OTHERS.split()),
]
# The keys that must be refused. Every other one must be given.
REFUSED = {
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite", "longcat_flash"], ("kv_heads", "head_size")),
    "gemma4_text": ("head_size",),
}


def weights(model, pattern):
    return {tuple(p.shape) for name, p in model.named_parameters() if re.search(pattern, name)}


@pytest.mark.sampled(8)
@pytest.mark.parametrize(("name", "changes"), MODELS)
def test_sizes_are_those_of_the_weights(name, changes, tmp_path):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {name}")
    config = transformers.AutoConfig.for_model(name, **changes)
    config.to_json_file(tmp_path / "config.json")
    found = model_sizes(str(tmp_path))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    sizes, hidden = found.sizes, found.sizes["hidden"]
    assert (sizes["vocab"], hidden) == model.get_output_embeddings().weight.shape
    assert tuple(key for key in HEADS if key not in sizes) == REFUSED.get(name, ())

    down = r"(down_proj|w2|fc2|fc_out|mlp\.c_proj|4h_to_h|mlp\.output_linear)(\.weight)?$"
    dense = {s for s in weights(model, rf"^(?!.*expert).*{down}") if len(s) == 2}
    experts = {s for s in weights(model, rf"(experts|moe)\.(output_linear|{down})") if len(s) == 3}
    if experts:
        ((count, *matrix),) = experts
        assert count == sizes["experts"]
        assert sorted(matrix) == sorted([hidden, sizes["expert_width"]])
        assert {m.top_k for m in model.modules() if hasattr(m, "top_k")} <= {sizes["top_k"]}
    else:
        assert sizes.keys().isdisjoint(EXPERTS)
    if dense:
        assert {tuple(sorted(s)) for s in dense} == {tuple(sorted([hidden, sizes["intermediate"]]))}
    elif shared := weights(model, rf"shared_expert\.{down}"):
        assert shared == {(hidden, sizes["intermediate"])}
    else:
        assert sizes["intermediate"] == sizes["expert_width"]

    if name not in REFUSED:
        query, key = (sizes[heads] * sizes["head_size"] for heads in HEADS[:2])
        if fused := weights(model, r"(qkv_proj|query_key_value|c_attn)\.weight"):
            assert {max(shape) for shape in fused} == {query + 2 * key}
        else:
            assert weights(model, r"\.k_proj\.weight") == {(key, hidden)}
            assert weights(model, r"(\.o_proj|attn\.(dense|out_proj))\.weight") == {(hidden, query)}
        head_sizes = {
            m.head_dim for m in model.modules() if hasattr(m, "k_proj") and hasattr(m, "head_dim")
        }
        assert head_sizes <= {sizes["head_size"]}

    rotated = {2 * len(b) for n, b in model.named_buffers() if n.endswith("inv_freq")}
    rotated |= {b.shape[1] for n, b in model.named_buffers() if n.endswith("embed_positions")}
    if len(rotated) == 1:
        rope = found.for_op(["head_size", "rotary"])
        assert {rope.get("rotary", rope["head_size"])} == rotated
    elif rotated:
        assert found.unknown.keys() & {"head_size", "rotary"}


@pytest.fixture
def saved(tmp_path):
    def saved(name, **changes):
        config = json.loads(transformers.AutoConfig.for_model(name).to_json_string())
        (tmp_path / "config.json").write_text(json.dumps({**config, **changes}))
        return str(tmp_path / "config.json")

    return saved


def planned(model, ops=(), **options):
    request = Request(find_ops(ops) if ops else (), model=model_sizes(model), **options)
    return make_plan(request, torch.device("cpu"))


@pytest.fixture(autouse=True)
def _any_size_fits(monkeypatch):
    monkeypatch.setattr("opstrata.bench._workloads.plan.too_large", lambda *_: None)


def test_the_expert_ops_get_the_experts_shapes(saved):
    plan = planned(saved("mixtral"), ["route_experts", "fused_moe"], shapes=[{"tokens": 3}])
    routing = {"tokens": 3, "experts": 8, "top_k": 2}
    experts = {**routing, "hidden": 4096, "expert_width": 14336}
    assert [case.shape for case in plan.cases] == [routing, experts]


def test_latent_attention_still_sizes_the_rotary_embedding(saved):
    (case,) = planned(saved("deepseek_v3"), ["rope"], shapes=[{"tokens": 3}]).cases
    assert case.shape == {"tokens": 3, "query_heads": 128, "kv_heads": 1, "head_size": 64}


def test_a_dense_model_leaves_out_the_expert_ops_and_says_so(saved, cli):
    plan = planned(saved("llama"), shapes=[{"tokens": 1}])
    names = {case.op.name for case in plan.cases}
    assert "opstrata::sample" in names
    for op in ("route_experts", "fused_moe"):
        assert f"opstrata::{op}" not in names
        assert any(f"{op} needs: it has no experts" in note for note in plan.notes)
    assert cli("explain --model", saved("llama", hidden_size=64, vocab_size=64)).code == 0


@pytest.mark.parametrize(
    ("name", "changes", "op", "message"),
    [
        ("llama", {}, "fused_moe", "it has no experts"),
        ("llama", {}, "route_experts", "it has no experts"),
        ("deepseek_v3", {}, "varlen_attention", "latent attention"),
        ("deepseek_v3", {}, "write_kv_cache", "latent attention"),
        ("llama", {"global_head_dim": 512}, "paged_attention", "head_dim differs from layer"),
        ("llama", {"intermediate_size": [1, 2]}, "silu_and_mul", "differs from layer to layer"),
        ("llama", {"total_experts": 8}, "silu_and_mul", "total_experts describes experts"),
        ("llama", {"v_head_dim": 64}, "paged_attention", "keys and its values differ"),
        ("mamba", {}, "silu_and_mul", "neither attention nor an MLP"),
    ],
)
def test_an_op_that_a_model_cannot_size_is_refused_by_name(saved, cli, name, changes, op, message):
    for command in ("bench", "explain"):
        run = cli(f"{command} {op} --model", saved(name, **changes))
        assert run.code == 2
        assert message in " ".join(run.err.split())


def test_a_shape_gives_what_the_model_does_not(saved):
    model = saved("llama", intermediate_size=[1, 2])
    (case,) = planned(model, ["silu_and_mul"], shapes=[{"tokens": 1, "intermediate": 6}]).cases
    assert case.shape == {"tokens": 1, "intermediate": 6}
