"""A decoder built from opstrata's operators: Llama, Qwen3, or Qwen3's mixture of experts.

transformers only supplies the weights. engine.py serves requests with it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from opstrata.kernels import (
    fused_add_rms_norm,
    fused_moe,
    paged_attention,
    rms_norm,
    rope,
    route_experts,
    silu_and_mul,
    varlen_attention,
    write_kv_cache,
)

PAGE_SIZE = 16


class Batch(NamedTuple):
    """The new tokens of one step, packed, and the sequences that they belong to."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T], each token's in its sequence
    slots: Tensor  # [T], where its key and value go; -1 for padding
    page_table: Tensor  # [B, pages]
    seq_lens: Tensor  # [B], with the new tokens
    query_starts: Tensor | None  # [B + 1]; None if each sequence has one new token


def frozen(*weights: Tensor) -> nn.Parameter:
    """The weights as one, so that one product serves them all."""
    return nn.Parameter(torch.cat(weights), requires_grad=False)


class Attention(nn.Module):
    def __init__(self, source: nn.Module, config, pages: int) -> None:
        super().__init__()
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.head_size, self.eps = source.head_dim, config.rms_norm_eps
        self.qkv = frozen(source.q_proj.weight, source.k_proj.weight, source.v_proj.weight)
        self.output = frozen(source.o_proj.weight)
        self.has_norms = hasattr(source, "q_norm")
        if self.has_norms:
            self.q_norm, self.k_norm = frozen(source.q_norm.weight), frozen(source.k_norm.weight)
        # Unused slots may hold anything.
        cache = self.qkv.new_empty(2, pages, PAGE_SIZE, self.heads[1], self.head_size)
        self.register_buffer("cache", cache, persistent=False)

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor) -> Tensor:
        # Views into one projection, which the kernels read in place.
        q, k, v = linear(x, self.qkv).unflatten(1, (-1, self.head_size)).split(self.heads, dim=1)
        if self.has_norms:
            q = rms_norm(q, self.q_norm, self.eps, cast_before_weight=True)
            k = rms_norm(k, self.k_norm, self.eps, cast_before_weight=True)
        q, k = rope(batch.positions, q, k, cos_sin)
        keys, values, scale = self.cache[0], self.cache[1], self.head_size**-0.5
        write_kv_cache(k, v, keys, values, batch.slots)
        if batch.query_starts is None:
            x = paged_attention(q, keys, values, batch.page_table, batch.seq_lens, scale)
        else:
            sequences = batch.page_table, batch.query_starts, batch.seq_lens
            x = varlen_attention(q, keys, values, *sequences, scale)
        return linear(x.flatten(1), self.output)


class DenseMlp(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.gate_up = frozen(source.gate_proj.weight, source.up_proj.weight)
        self.down = frozen(source.down_proj.weight)

    def forward(self, x: Tensor) -> Tensor:
        return linear(silu_and_mul(linear(x, self.gate_up)), self.down)


class Experts(nn.Module):
    def __init__(self, source: nn.Module, config) -> None:
        super().__init__()
        self.top_k, self.renormalize = config.num_experts_per_tok, config.norm_topk_prob
        self.router = frozen(source.gate.weight)
        self.gate_up = frozen(source.experts.gate_up_proj)
        self.down = frozen(source.experts.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = route_experts(
            linear(x, self.router), self.top_k, "softmax", self.renormalize
        )
        return fused_moe(x, self.gate_up, self.down, weights, ids)


class Layer(nn.Module):
    def __init__(self, source: nn.Module, config, pages: int) -> None:
        super().__init__()
        self.eps = config.rms_norm_eps
        self.attention_norm = frozen(source.input_layernorm.weight)
        self.attention = Attention(source.self_attn, config, pages)
        self.mlp_norm = frozen(source.post_attention_layernorm.weight)
        has_experts = hasattr(source.mlp, "experts")
        self.mlp = Experts(source.mlp, config) if has_experts else DenseMlp(source.mlp)

    def forward(self, x: Tensor, residual: Tensor, batch: Batch, cos_sin: Tensor):
        x, residual = fused_add_rms_norm(x, residual, self.attention_norm, self.eps, 0.0, True)
        x = self.attention(x, batch, cos_sin)
        x, residual = fused_add_rms_norm(x, residual, self.mlp_norm, self.eps, 0.0, True)
        return self.mlp(x), residual


class Decoder(nn.Module):
    """Takes its weights from a Hugging Face causal model, and holds a cache of so many pages."""

    def __init__(self, source: nn.Module, pages: int = 64) -> None:
        super().__init__()
        config, body = source.config, source.model
        require_supported(source)
        self.pages, self.eps, self.vocab = pages, config.rms_norm_eps, config.vocab_size
        self.embedding, self.head = frozen(body.embed_tokens.weight), frozen(source.lm_head.weight)
        self.layers = nn.ModuleList(Layer(layer, config, pages) for layer in body.layers)
        self.norm = frozen(body.norm.weight)
        frequencies = body.rotary_emb.inv_freq.float()
        angles = torch.arange(pages * PAGE_SIZE, device=frequencies.device)[:, None] * frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) * body.rotary_emb.attention_scaling
        self.register_buffer("cos_sin", cos_sin, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """The logits that follow each sequence's last new token."""
        x = embedding(batch.tokens, self.embedding)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, batch, self.cos_sin)
        if batch.query_starts is not None:
            last = batch.query_starts[1:] - 1
            x, residual = x[last], residual[last]
        x, _ = fused_add_rms_norm(x, residual, self.norm, self.eps, 0.0, True)
        return linear(x, self.head)


def require_supported(source: nn.Module) -> None:
    config = source.config
    if config.model_type not in ("llama", "qwen3", "qwen3_moe"):
        raise ValueError(f"this example runs Llama, Qwen3 and Qwen3-MoE, not {config.model_type}")
    lacking = {
        "biases": any(name.endswith(".bias") for name, _ in source.named_parameters()),
        "a sliding window": getattr(config, "sliding_window", None),
        "another activation than SiLU": config.hidden_act != "silu",
        "angles that change with the length": source.model.rotary_emb.rope_type
        in ("dynamic", "longrope"),
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise ValueError(f"this example runs no model with {feature}")
