"""A Llama decoder built from opstrata's operators, with a paged KV cache.

    python examples/llama.py "What is the capital of France?" "Name three colours." [--compile]

transformers only supplies the weights and the tokenizer.
"""

import argparse
import contextlib
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from opstrata.core import inductor_partition_rule_context
from opstrata.kernels import (
    fused_add_rms_norm,
    paged_attention,
    rope,
    silu_and_mul,
    write_kv_cache,
)

PAGE_SIZE = 16


def frozen(*modules: nn.Module) -> nn.Parameter:
    """The modules' weights as one matrix, so that one product serves them all."""
    return nn.Parameter(torch.cat([module.weight for module in modules]), requires_grad=False)


class Layer(nn.Module):
    def __init__(self, source: nn.Module, config, pages: int) -> None:
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.head_size, self.eps = attention.head_dim, config.rms_norm_eps
        self.attention_norm = frozen(source.input_layernorm)
        self.qkv = frozen(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = frozen(attention.o_proj)
        self.mlp_norm = frozen(source.post_attention_layernorm)
        self.gate_up = frozen(mlp.gate_proj, mlp.up_proj)
        self.down = frozen(mlp.down_proj)
        for name in ("keys", "values"):  # Unused slots may hold anything.
            cache = self.qkv.new_empty(pages, PAGE_SIZE, self.heads[1], self.head_size)
            self.register_buffer(name, cache, persistent=False)

    def forward(self, x, residual, positions, slots, page_table, cos_sin):
        x, residual = fused_add_rms_norm(x, residual, self.attention_norm, self.eps, 0.0, True)
        # Views into one projection, which the kernels read in place.
        q, k, v = linear(x, self.qkv).unflatten(1, (-1, self.head_size)).split(self.heads, dim=1)
        q, k = rope(positions, q, k, cos_sin)
        write_kv_cache(k, v, self.keys, self.values, slots)
        scale = self.head_size**-0.5
        x = paged_attention(q, self.keys, self.values, page_table, positions + 1, scale)
        x = linear(x.flatten(1), self.output)
        x, residual = fused_add_rms_norm(x, residual, self.mlp_norm, self.eps, 0.0, True)
        return linear(silu_and_mul(linear(x, self.gate_up)), self.down), residual


class Llama(nn.Module):
    """Takes its weights from a Hugging Face LlamaForCausalLM."""

    def __init__(self, source: nn.Module, pages: int = 64) -> None:
        super().__init__()
        config, body = source.config, source.model
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
            raise ValueError(f"this example runs a Llama with no biases, not {config.name_or_path}")
        self.pages, self.eps = pages, config.rms_norm_eps
        self.embedding, self.head = frozen(body.embed_tokens), frozen(source.lm_head)
        self.layers = nn.ModuleList(Layer(layer, config, pages) for layer in body.layers)
        self.norm = frozen(body.norm)
        frequencies = body.rotary_emb.inv_freq.float()
        angles = torch.arange(pages * PAGE_SIZE, device=frequencies.device)[:, None] * frequencies
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) * body.rotary_emb.attention_scaling
        self.register_buffer("cos_sin", cos_sin, persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor, page_table: Tensor) -> Tensor:
        """Final states for any mix of tokens, each with its position and its sequence's pages.

        A token attends up to its own position, so a whole prompt goes through as one batch.
        """
        page = page_table.gather(1, positions[:, None] // PAGE_SIZE)[:, 0]
        slots = page * PAGE_SIZE + positions % PAGE_SIZE
        x = embedding(tokens, self.embedding)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, positions, slots, page_table, self.cos_sin)
        return fused_add_rms_norm(x, residual, self.norm, self.eps, 0.0, True)[0]


@torch.no_grad()
def generate(model: Llama, prompts: list[list[int]], steps: int, compiled: bool = False) -> Tensor:
    """The next `steps` greedy tokens of each prompt."""
    if steps < 1 or not prompts or not all(prompts):
        raise ValueError("generate needs at least one step, and a token in every prompt")
    device = model.head.device
    each = math.ceil((max(map(len, prompts)) + steps) / PAGE_SIZE)
    if each * len(prompts) > model.pages:
        raise ValueError(f"this needs {each * len(prompts)} pages, and the cache has {model.pages}")
    # Dealt out in turn, as an engine's allocator would, so no sequence's pages are adjacent.
    table = torch.arange(each * len(prompts), device=device).view(each, -1).T.contiguous()
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    tokens = torch.tensor([token for prompt in prompts for token in prompt], device=device)
    positions = torch.cat([torch.arange(len(prompt), device=device) for prompt in prompts])

    forward, context = model, contextlib.nullcontext()
    if compiled:
        # Engines split the graph at attention, and put the pieces between into CUDA graphs.
        forward = torch.compile(model, fullgraph=True, dynamic=True)
        context = inductor_partition_rule_context([paged_attention])
    with context:
        states = forward(tokens, positions, table.repeat_interleave(lengths, dim=0))
        chosen = [linear(states[lengths.cumsum(0) - 1], model.head).argmax(-1)]
        for step in range(steps - 1):
            states = forward(chosen[-1], lengths + step, table)
            chosen.append(linear(states, model.head).argmax(-1))
    return torch.stack(chosen, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=["What is the capital of France?"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    source = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in options.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    pages = len(prompts) * math.ceil((max(map(len, prompts)) + options.steps) / PAGE_SIZE)
    model = Llama(source, pages).to("cuda" if torch.cuda.is_available() else "cpu")
    answers = generate(model, prompts, options.steps, options.compile).tolist()
    for question, answer in zip(options.questions, answers, strict=True):
        end = [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        print(f"> {question}\n{tokenizer.decode(answer[:end])}\n")


if __name__ == "__main__":
    main()
