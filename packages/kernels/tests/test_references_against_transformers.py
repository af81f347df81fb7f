"""The references, against the layers and logits processors of transformers."""

import pytest
import torch
from transformers import GemmaConfig, LlamaConfig
from transformers.generation.logits_process import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
)
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama

from opstrata import kernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def _seeded_inference():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def activations(dtype):
    """With the outlier that SmolLM2 really has, whose square overflows float16."""
    x = torch.randn(2, 7, 576) * 3
    x[0, 0, 5] = 24192
    return x.to(dtype)


def randomised(norm, dtype):
    norm.weight.normal_()
    return norm.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rms_norm_is_llamas_bit_for_bit_with_cast_before_weight(dtype):
    x, norm = activations(dtype), randomised(llama.LlamaRMSNorm(576, eps=1e-5), dtype)
    assert torch.equal(kernels.rms_norm(x, norm.weight, 1e-5, cast_before_weight=True), norm(x))
    assert torch.equal(kernels.rms_norm(x, norm.weight, 1e-5), norm(x)) == (dtype == torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("float32_weight", [False, True])
def test_rms_norm_is_gemmas_bit_for_bit_with_an_offset_of_one(dtype, float32_weight):
    x = activations(dtype)
    norm = randomised(gemma.GemmaRMSNorm(576), torch.float32 if float32_weight else dtype)
    assert torch.equal(kernels.rms_norm(x, norm.weight, weight_offset=1.0), norm(x))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_add_normalises_the_unrounded_sum_and_returns_the_rounded_one(dtype):
    x, residual = activations(dtype), activations(dtype)
    norm = randomised(gemma.GemmaRMSNorm(576), dtype)
    out, total = kernels.fused_add_rms_norm(x, residual, norm.weight, weight_offset=1.0)
    assert torch.equal(total, x + residual)
    assert torch.equal(out, norm(x.float() + residual.float()).to(dtype))


@pytest.mark.parametrize(
    ("mlp", "config", "activation", "gated"),
    [
        (llama.LlamaMLP, LlamaConfig, "silu", kernels.silu_and_mul),
        (
            gemma.GemmaMLP,
            GemmaConfig,
            "gelu_pytorch_tanh",
            lambda x: kernels.gelu_and_mul(x, "tanh"),
        ),
        (llama.LlamaMLP, LlamaConfig, "gelu_python", kernels.gelu_and_mul),
    ],
)
def test_gated_activations_complete_an_mlp(mlp, config, activation, gated):
    layer = mlp(config(hidden_size=32, intermediate_size=50, hidden_act=activation))
    x = torch.randn(2, 3, 32) * 4
    fused = torch.cat([layer.gate_proj(x), layer.up_proj(x)], dim=-1)
    torch.testing.assert_close(layer.down_proj(gated(fused)), layer(x))


def llama_angles(size):
    """cos and sin as transformers has them, `[1, 50, size]`, and the same as a cache."""
    rotary = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=size))
    cos, sin = rotary(torch.zeros(1), torch.arange(50)[None])
    return cos, sin, torch.cat([cos[0, :, : size // 2], sin[0, :, : size // 2]], dim=1)


@pytest.mark.parametrize(("model", "rotary"), [(llama, 32), (neox, 8)], ids=["whole", "partial"])
def test_rope_turns_the_two_halves(model, rotary):
    positions, (cos, sin, cache) = torch.tensor([49, 0, 7, 7]), llama_angles(rotary)
    query, key, _ = torch.randn(4, 10, 32).split([6, 2, 2], dim=1)
    expected = model.apply_rotary_pos_emb(
        query[None], key[None], cos[:, positions], sin[:, positions], unsqueeze_dim=2
    )
    torch.testing.assert_close(kernels.rope(positions, query, key, cache), [x[0] for x in expected])


def test_interleaved_rope_is_gpt_js():
    positions, (query, key) = torch.tensor([3, 19, 0]), torch.randn(2, 3, 4, 16)
    sin, cos = gptj.create_sinusoidal_positions(20, 16).chunk(2, dim=1)
    angles = sin[None, positions], cos[None, positions]
    expected = [gptj.apply_rotary_pos_emb(x[None], *angles)[0] for x in (query, key)]
    found = kernels.rope(positions, query, key, torch.cat([cos, sin], dim=1), interleaved=True)
    torch.testing.assert_close(found, expected)


def test_softmax_follows_the_temperature_warper():
    logits = torch.randn(3, 1000) * 5
    logits[:, ::3] = -torch.inf
    expected = TemperatureLogitsWarper(0.7)(None, logits).softmax(-1)
    torch.testing.assert_close(kernels.softmax(logits, 0.7), expected, rtol=1e-6, atol=0)


def test_repetition_follows_the_logits_processor_for_prompt_and_output():
    logits, ids, none = torch.randn(3, 50), torch.randint(50, (3, 30)), torch.zeros(3)
    penalties = [0.8, 1.0, 1.7]
    found = kernels.apply_penalties(
        logits, ids[:, :20], ids[:, 20:], none, none, torch.tensor(penalties)
    )
    for row, penalty in enumerate(penalties):
        processor = RepetitionPenaltyLogitsProcessor(penalty)
        torch.testing.assert_close(found[row], processor(ids[row, None], logits[row, None])[0])


def test_soft_capped_attention_is_gemma_2s():
    query, (keys, values) = torch.randn(1, 6, 16) * 4, torch.randn(2, 3, 4, 2, 16)
    layer = torch.nn.Module().eval()
    layer.num_key_value_groups = 3
    dense = [cache.flatten(0, 1)[None, :10].transpose(1, 2) for cache in (keys, values)]
    expected, _ = gemma2.eager_attention_forward(
        layer, query[:, :, None], *dense, None, scaling=0.25, softcap=2.0
    )
    table, lengths = torch.tensor([[0, 1, 2]]), torch.tensor([10])
    found = kernels.paged_attention(query, keys, values, table, lengths, 0.25, soft_cap=2.0)
    torch.testing.assert_close(found, expected[:, 0])
