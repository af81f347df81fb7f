"""The references of attention, experts and sampling, against torch and transformers."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from opstrata.kernels import (
    fused_moe,
    route_experts,
    sample,
    varlen_attention,
    write_fp8_kv_cache,
)

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


COUNTS, LENGTHS = [5, 0, 1, 9], [5, 3, 12, 11]


def paged(tokens):
    """A `[sequences, 12, heads, size]` tensor as a cache whose pages of four are in reverse."""
    return tokens.reshape(-1, 4, *tokens.shape[2:]).flip(0)


def attention_inputs():
    keys, values = torch.randn(2, 4, 12, 2, 8)
    table = torch.arange(12).flip(0).view(4, 3)
    starts = torch.tensor([0, *COUNTS]).cumsum(0)
    query = torch.randn(sum(COUNTS), 6, 8)
    return keys, values, (query, paged(keys), paged(values), table, starts, torch.tensor(LENGTHS))


def each_sequence(query, keys, values, window):
    """The query, keys and values as `[1, heads, tokens, size]`, and the mask."""
    for new, key, value, length in zip(query.split(COUNTS), keys, values, LENGTHS, strict=True):
        mask = torch.ones(length, length).tril().triu(1 - window).bool()[length - len(new) :]
        yield *(t[None].transpose(1, 2) for t in (new, key[:length], value[:length])), mask


@pytest.mark.parametrize("window", [None, 1, 4])
def test_varlen_attention_is_torchs_attention_of_each_sequence(window):
    keys, values, arguments = attention_inputs()
    expected = [
        scaled_dot_product_attention(*parts, scale=0.3, enable_gqa=True)[0].transpose(0, 1)
        for parts in each_sequence(arguments[0], keys, values, window or 99)
    ]
    torch.testing.assert_close(varlen_attention(*arguments, 0.3, window), torch.cat(expected))


@pytest.mark.parametrize("model", ["gpt_oss", "gemma2"])
def test_sinks_and_the_soft_cap_are_those_of_transformers(model):
    modeling = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    keys, values, arguments = attention_inputs()
    layer = torch.nn.Module().eval()
    layer.num_key_value_groups, layer.sinks = 3, torch.randn(6)
    ours, theirs = {"sinks": layer.sinks}, {}
    if model == "gemma2":
        ours, theirs = {"soft_cap": 1.5}, {"softcap": 1.5}
    expected = [
        modeling.eager_attention_forward(
            layer, q, k, v, mask.float().log()[None, None], scaling=0.3, **theirs
        )[0][0]
        for q, k, v, mask in each_sequence(arguments[0], keys, values, 99)
        if len(mask)
    ]
    torch.testing.assert_close(varlen_attention(*arguments, 0.3, **ours), torch.cat(expected))


def test_rows_that_are_in_no_sequence_get_zeros_and_change_no_other():
    *_, (query, keys, values, table, starts, lengths) = attention_inputs()
    plain = varlen_attention(query, keys, values, table, starts, lengths, 0.3)
    padding = torch.full((2, 6, 8), math.nan)
    padded = torch.cat([padding, query, padding])
    found = varlen_attention(padded, keys, values, table, starts + 2, lengths, 0.3)
    torch.testing.assert_close(found, torch.cat([padding, plain, padding]).nan_to_num())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_an_fp8_cache_saturates_and_is_read_back_with_its_scales(dtype):
    key = torch.tensor([[[1.0, -3.0, 1e9, -math.inf]]])
    caches, scales = torch.zeros(2, 1, 2, 1, 4).to(dtype), (torch.tensor(0.5), torch.tensor([0.25]))
    write_fp8_kv_cache(key, key, *caches, torch.tensor([0]), *scales)
    top = torch.finfo(dtype).max
    assert caches[:, 0, 0, 0].tolist() == [[2, -6, top, -top], [4, -12, top, -top]]
    indices = torch.tensor([[0]]), torch.tensor([0, 1]), torch.tensor([1])
    found = varlen_attention(key.clamp(-1, 1), *caches, *indices, 1.0, None, None, None, *scales)
    assert found.flatten().tolist() == [1, -3, top / 4, -top / 4]


def test_routing_and_the_experts_are_qwen3s_sparse_block():
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes = {"hidden_size": 16, "moe_intermediate_size": 24, "num_experts": 8}
    config = qwen.Qwen3MoeConfig(**sizes, num_experts_per_tok=3, norm_topk_prob=True)
    block, x = qwen.Qwen3MoeSparseMoeBlock(config), torch.randn(7, 16)
    for weight in block.parameters():
        weight.normal_(std=0.3)
    weights, ids = route_experts(x @ block.gate.weight.T, 3)
    found = fused_moe(x, block.experts.gate_up_proj, block.experts.down_proj, weights, ids)
    torch.testing.assert_close(found, block(x[None])[0])


def test_a_bias_moves_the_choice_and_not_the_weights_and_ties_go_to_the_lower_id():
    logits = torch.tensor([[0.0, 2.0, 2.0, -1.0]])
    assert route_experts(logits, 3)[1].tolist() == [[1, 2, 0]]
    weights, ids = route_experts(logits, 2, "sigmoid", False, torch.tensor([0.0, 0, 0, 5]))
    assert (ids.tolist(), ids.dtype) == ([[3, 1]], torch.int32)
    torch.testing.assert_close(weights, torch.tensor([[-1.0, 2.0]]).sigmoid())


def test_another_ranks_expert_adds_nothing_whatever_its_weight():
    x, gate_up, down = torch.randn(1, 4), torch.randn(2, 6, 4), torch.randn(2, 4, 3)
    alone = fused_moe(x, gate_up, down, torch.ones(1, 1), torch.tensor([[1]]))
    weights, ids = torch.tensor([[math.nan, 1.0, 5.0]]), torch.tensor([[-1, 1, 2]])
    assert torch.equal(fused_moe(x, gate_up, down, weights, ids), alone)


@pytest.mark.parametrize(
    "request_", [(0.7, 0, 1.0, 0.0), (1.3, 20, 1.0, 0.0), (1.0, 0, 0.8, 0.0), (2.0, 40, 0.9, 0.2)]
)
def test_sample_draws_from_what_transformers_warpers_leave(request_):
    temperature, top_k, top_p, min_p = request_
    logits, uniform = 2 * torch.randn(200, 97, dtype=torch.float64), torch.rand(200).double()
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 97),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    mass = transformers.LogitsProcessorList(warpers)(None, logits).softmax(-1).cumsum(-1)
    settings = [
        torch.full((200,), v, dtype=torch.int64 if v is top_k else torch.float64) for v in request_
    ]
    assert torch.equal(sample(logits, *settings, uniform), (mass <= uniform[:, None]).sum(-1))


@pytest.mark.parametrize(
    ("logits", "request_", "expected"),
    [
        ([1.0, 3, 3], (0.0, 0, 1.0, 0.0, 0.9), 1),
        ([1.0, 3, 3], (1.0, 1, 1.0, 0.0, 0.9), 2),
        ([1.0, 3, 2], (1.0, 0, 0.0, 9.0, 0.9), 1),
        ([1.0, 3, -math.inf], (1.0, 0, 1.0, 0.0, 1.0), 1),
        ([math.nan, 0, 0], (1.0, 0, 1.0, 0.0, 0.0), 1),
        ([0, math.inf, 0], (1.0, 0, 1.0, 0.0, 0.9), 1),
        ([-math.inf] * 3, (1.0, 0, 1.0, 0.0, 0.9), 0),
    ],
    ids=["greedy", "a tie", "the best stays", "uniform of 1", "NaN", "infinity", "nothing"],
)
def test_sample_at_its_edges(logits, request_, expected):
    assert sample(torch.tensor([logits]), *(torch.tensor([v]) for v in request_)).item() == expected
