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
_NEAR_TIE_OF_EXPERTS = 0.01  # In float16 these models' routers are typically off by 0.004.


def tiny_model(family: str, folder: Path) -> Path:
    """Saved under `folder`, with the same weights on each run."""
    name, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **_SIZES, **settings)
    AutoModelForCausalLM.from_config(config).half().save_pretrained(folder / family)
    return folder / family


def right_tokens(model: str | Path, prompts: Tokens, answers: Tokens) -> tuple[int, int]:
    """How many tokens are transformers' greedy choice on the CPU, and how many were judged.

    A token is not judged if its choice of experts is a near tie, since either choice is right.
    """
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    experts = getattr(stock.config, "num_experts_per_tok", 0)
    options = {"output_router_logits": True} if experts else {}
    right = judged = 0
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            output = stock(torch.tensor([[*prompt, *answer]]), **options)
        positions = slice(len(prompt) - 1, -1)
        is_judged = torch.ones(len(answer), dtype=torch.bool)
        for scores in output.router_logits if experts else ():
            best = scores[positions].topk(experts + 1).values
            is_judged &= best[:, -2] - best[:, -1] > _NEAR_TIE_OF_EXPERTS
        logits = output.logits[0, positions]
        chosen = logits[range(len(answer)), list(answer)]
        right += int((logits.amax(1) - chosen < _NEAR_TIE)[is_judged].sum())
        judged += int(is_judged.sum())
    return right, judged
