"""Tiny random models for the engines to serve, and a judge of the tokens that they give."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

Tokens = Sequence[Sequence[int]]

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    # With the usual 0.02 all logits are nearly equal, and any token would count as right.
    "initializer_range": 0.2,
}
# Each family's name in transformers, and its own settings.
FAMILIES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3_text", {"sliding_window": 16, "query_pre_attn_scalar": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}
_NEAR_TIE = 0.05  # Between logits. Half precision may decide it either way.


def tiny_model(family: str, folder: Path) -> Path:
    """Saved under `folder`, with the same weights on each run."""
    name, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **_SIZES, **settings)
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder / family)
    return folder / family


def right_tokens(model: str | Path, prompts: Tokens, answers: Tokens) -> tuple[int, int]:
    """How many tokens are transformers' greedy choice on the CPU, and how many there are."""
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    right = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = stock(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        chosen = logits[range(len(answer)), list(answer)]
        right += int((logits.amax(1) - chosen < _NEAR_TIE).sum())
    return right, sum(map(len, answers))
