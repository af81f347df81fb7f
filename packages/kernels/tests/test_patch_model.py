import copy
import pickle
from collections import Counter

import pytest
import torch

from opstrata.core import get_op, observe_calls
from opstrata.kernels import patch_model
from opstrata.kernels._transformers import _patch

transformers = pytest.importorskip("transformers")

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "num_key_value_heads": 4}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
CONFIGS = {
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {**EXPERTS, "num_experts": 4},
    "mixtral": LOCAL,
    "gpt_oss": LOCAL,
    "glm4_moe": {**EXPERTS, **ROUTED},
    "deepseek_v3": {**EXPERTS, **ROUTED, **LATENT},
    "llama4_text": {**LOCAL, "intermediate_size_mlp": 40},
    "qwen3_5_text": HYBRID,
    "gemma4_text": {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
}


def two_layers(norms_in_each, activation="silu_and_mul", ropes=2):
    """The calls in a pass through two layers and the final norm."""
    calls = {"rms_norm": 2 * norms_in_each + 1, activation: 2, "rope": ropes}
    return {name: count for name, count in calls.items() if name and count}


FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi3", "granite", "smollm3"], two_layers(2)),
    **dict.fromkeys(["ministral", "ministral3", "qwen2_moe", "glm4_moe"], two_layers(2)),
    **dict.fromkeys(["qwen3", "olmo2", "olmo3", "glm4", "exaone4", "lfm2"], two_layers(4)),
    "gemma": two_layers(2, "gelu_and_mul"),
    "gemma2": two_layers(4, "gelu_and_mul"),
    "gemma3_text": two_layers(6, "gelu_and_mul"),
    "gemma4_text": {"rms_norm": 16, "gelu_and_mul": 2},
    "mixtral": two_layers(2, None),
    "gpt_oss": two_layers(2, None),
    "qwen3_moe": two_layers(4, None),
    "deepseek_v3": two_layers(4, ropes=0),
    "llama4_text": two_layers(2, ropes=0),
    "qwen3_5_text": two_layers(3, ropes=1),
}
IDS = torch.tensor([[5, 9, 2, 44, 7], [3, 3, 60, 1, 12]])


@pytest.fixture
def _uncompiled(monkeypatch):
    """Compiling takes seconds for each family, and one test covers it."""
    monkeypatch.setattr(_patch, "warmup", lambda *arguments: None)


uncompiled = pytest.mark.usefixtures("_uncompiled")


def tiny(family, dtype=torch.float32, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 64}
    counts = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    options = {**sizes, **counts, "pad_token_id": 0, **CONFIGS.get(family, {}), **changes}
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # The usual start, all ones, would hide a wrong norm.
        parameter.data.normal_(std=0.3)
    return model.to(dtype).eval()


def calls_of(model, ids=IDS):
    seen = Counter()
    with torch.no_grad(), observe_calls(lambda name, _: seen.update([name.split("::")[1]])):
        return model(ids).logits, dict(seen)


def greedy(model):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])
    options = {"do_sample": False, "max_new_tokens": 6, "pad_token_id": 0}
    return model.generate(IDS, attention_mask=mask, **options).tolist()


@pytest.mark.sampled(7)
@uncompiled
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_results_and_calls_what_the_report_says(family):
    model, other = tiny(family), tiny(family)
    (logits, _), tokens = calls_of(model), greedy(model)
    patch = patch_model(model)
    found, calls = calls_of(model)
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
    assert greedy(model) == tokens
    assert calls == Counter(patch.replaced.values()) == FAMILIES[family]
    assert calls_of(other)[1] == {}
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)

    patch.undo()
    assert torch.equal(calls_of(model)[0], logits)
    assert [type(m) for m in model.modules()] == [type(m) for m in other.modules()]


@pytest.mark.sampled(7)
@uncompiled
@pytest.mark.parametrize("family", FAMILIES)
def test_norms_round_as_their_family_does(family):
    model, x = tiny(family, torch.bfloat16), torch.randn(64, 32).bfloat16()
    name = "model.embedding_norm" if family == "lfm2" else "model.norm"
    with torch.no_grad():
        expected = model.get_submodule(name)(x)
        assert patch_model(model).replaced[name] == "rms_norm"
        assert torch.equal(model.get_submodule(name)(x), expected)
        assert calls_of(model)[1] == FAMILIES[family]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        *(
            pytest.param(family, marks=pytest.mark.exhaustive)
            for family in ("gemma3_text", "phi3", "glm4", "gpt_oss", "deepseek_v3", "qwen3_5_text")
        ),
    ],
)
def test_every_call_of_a_patched_model_runs_the_compiled_kernel(family):
    model, selected = tiny(family), set()
    tokens = greedy(model)
    patch_model(model)

    def note(name, arguments):
        selected.add(get_op(name).explain(**arguments).selected)

    with observe_calls(note):
        assert greedy(model) == tokens
    assert selected == {"inductor"}


@uncompiled
def test_gradients_autocast_and_other_dtypes_still_work():
    stock, model = tiny("llama"), tiny("llama")
    patch_model(model)
    for each in (stock, model):
        each(IDS, labels=IDS).loss.backward()
    gradients = [[p.grad for p in each.parameters()] for each in (model, stock)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    with torch.autocast("cpu"):
        torch.testing.assert_close(calls_of(model)[0], calls_of(stock)[0], atol=0.1, rtol=0.05)
    doubles = [calls_of(each.double())[0] for each in (model, stock)]
    torch.testing.assert_close(*doubles, atol=1e-4, rtol=1e-4)


@uncompiled
def test_a_patched_model_compiles_copies_pickles_and_saves(tmp_path):
    model = tiny("llama")
    patch_model(model)
    logits, calls = calls_of(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (compiled, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        found, their_calls = calls_of(other)
        torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
        assert their_calls == calls
    model.save_pretrained(tmp_path)
    found, none = calls_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
    assert none == {}


@uncompiled
def test_hooks_on_a_projection_still_run():
    model = tiny("llama")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, out: out * 3)
    expected, _ = calls_of(model)
    patch_model(model)
    torch.testing.assert_close(calls_of(model)[0], expected, atol=1e-4, rtol=1e-4)


@uncompiled
def test_patching_twice_is_undone_at_once():
    model = tiny("llama")
    first, second = patch_model(model), patch_model(model)
    assert first.replaced == second.replaced
    second.undo()
    assert calls_of(model)[1] == {}


@uncompiled
def test_what_cannot_be_replaced_is_left_with_its_reason():
    model = tiny("llama", hidden_act="relu")
    model.model.norm.forward = lambda x: x
    patch = patch_model(model)
    assert "computes relu" in patch.left["model.layers.0.mlp"]
    assert "already been replaced" in patch.left["model.norm"]
    assert "left 2 modules: it computes relu" in str(patch)
    assert calls_of(model)[1] == {"rms_norm": 4, "rope": 2}


def test_an_unknown_architecture_is_untouched():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config)
    with pytest.warns(UserWarning, match="GPT2LMHeadModel is left untouched.*Llama"):
        assert patch_model(model).replaced == {}
    assert calls_of(model)[1] == {}


@pytest.mark.network
def test_smollm2_gives_the_same_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Tea is", return_tensors="pt")
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=48)
    assert len(patch_model(model).replaced) == 121
    assert torch.equal(model.generate(**prompt, do_sample=False, max_new_tokens=48), expected)


@uncompiled
@torch.no_grad()
def test_a_patched_mlp_works_under_vmap_and_global_hooks_and_a_hooked_activation_is_left():
    model, x, seen = tiny("llama"), torch.randn(2, 3, 32), []
    mlp = model.model.layers[0].mlp
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
    expected = mlp(x)
    assert "hook" in patch_model(model).left["model.layers.1.mlp"]
    torch.testing.assert_close(torch.vmap(mlp)(x), expected, atol=1e-4, rtol=1e-4)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        mlp(x)
    assert seen == [mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj, mlp]
