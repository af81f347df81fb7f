"""The calls whose times Liger's table records, as its benchmark scripts of that date made them.

Each function takes a row's sizes, and gives a `Benchmark`. It imports Liger itself, since the rows
are from several releases.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Sizes = Mapping[str, Any]


@dataclass(frozen=True)
class Benchmark:
    """`forward` gives the result, and `backward` takes it. Gradients of `fresh` start as None.

    With `repeats_forward`, the rows that are called backward timed both.
    """

    forward: Callable[[], Any]
    backward: Callable[[Any], object]
    fresh: tuple[Tensor, ...] = ()
    repeats_forward: bool = False
    backward_of_full: Callable[[Any], object] | None = None


def function(module: str, name: str) -> Callable[..., Any]:
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply


def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def usual(forward: Callable[[], Tensor], *fresh: Tensor) -> Benchmark:
    """By Liger's shared helper, whose full run also draws the gradient."""
    gradient = torch.randn_like(forward())
    return Benchmark(
        forward,
        lambda y: y.backward(gradient, retain_graph=True),
        fresh,
        backward_of_full=lambda y: y.backward(torch.randn_like(y), retain_graph=True),
    )


def with_given_gradient(forward: Callable[[], Tensor], x: Tensor) -> Benchmark:
    gradient = torch.randn_like(x)
    return Benchmark(forward, lambda y: y.backward(gradient, retain_graph=True), (x,))


def summed(forward: Callable[[], Tensor], x: Tensor) -> Benchmark:
    return Benchmark(forward, lambda y: y.sum().backward(), (x,), repeats_forward=True)


def embedding(sizes: Sizes) -> Benchmark:
    table = leaf(sizes["V"], sizes["D"])
    ids = torch.randint(sizes["V"], (sizes["B"], sizes["T"]), device="cuda")
    look_up = function("experimental.embedding", "LigerEmbeddingFunction")
    return usual(lambda: look_up(table, ids))


def rms_norm(sizes: Sizes) -> Benchmark:
    x, weight = leaf(sizes["M"], sizes["H"], dtype=sizes["dtype"]), leaf(sizes["H"])
    norm = function("rms_norm", "LigerRMSNormFunction")
    return with_given_gradient(lambda: norm(x, weight, sizes["eps"], 0.0, "llama"), x)


def megatron_rms_norm(sizes: Sizes) -> Benchmark:
    x = leaf(sizes["S"], sizes["B"], sizes["H"], dtype=torch.bfloat16)
    weight, norm = leaf(sizes["H"], dtype=x.dtype), function("rms_norm", "LigerRMSNormFunction")
    return summed(lambda: norm(x, weight, 1e-6, 0.0, "llama", False, None), x)


def swiglu(sizes: Sizes) -> Benchmark:
    hidden, width, dtype = sizes["hidden_size"], sizes["intermediate_size"], sizes["dtype"]
    x = leaf(sizes.get("B", 1), sizes["T"], hidden, dtype=dtype)
    gate, up = leaf(width, hidden, dtype=dtype), leaf(width, hidden, dtype=dtype)
    down, linear = leaf(hidden, width, dtype=dtype), torch.nn.functional.linear
    activate = function("swiglu", "LigerSiLUMulFunction")
    return usual(lambda: linear(activate(linear(x, gate), linear(x, up)), down), x)


def megatron_swiglu(sizes: Sizes) -> Benchmark:
    x = leaf(sizes["S"] * sizes["B"], 2 * sizes["ffn_local"], dtype=torch.bfloat16)
    activate = function("swiglu", "LigerFusedGateUpSiLUMulFunction")
    return summed(lambda: activate(x, sizes["provider"] == "liger_in_place"), x)


def relu_squared(sizes: Sizes) -> Benchmark:
    x = leaf(sizes["M"], sizes["N"], dtype=sizes["dtype"])
    return with_given_gradient(lambda: function("relu_squared", "LigerReLUSquaredFunction")(x), x)


def distributions(sizes: Sizes) -> tuple[Tensor, Tensor]:
    """The first is no leaf, so a backward pass goes on through its log_softmax."""
    rows = sizes.get("BT") or sizes["B"] * sizes["T"]
    logits = leaf(rows, sizes.get("V") or sizes["vocab_size"])
    return logits.log_softmax(-1), torch.randn_like(logits)


def jsd(sizes: Sizes) -> Benchmark:
    (student, teacher), loss = distributions(sizes), function("jsd", "LigerJSDFunction")
    return of_a_loss(lambda: loss(student, teacher, None, 0.5, -100))


def kl_div(sizes: Sizes) -> Benchmark:
    (student, teacher), loss = distributions(sizes), function("kl_div", "LigerKLDivLossFunction")
    return of_a_loss(lambda: loss(student, teacher, sizes["reduction"], False, 1e-10))


def of_a_loss(forward: Callable[[], Tensor]) -> Benchmark:
    gradient = torch.randn((), device="cuda")
    return Benchmark(forward, lambda y: y.backward(gradient, retain_graph=True))


def heads(sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Queries and keys, `[1, tokens, heads, size]`."""
    tokens = sizes.get("T") or sizes["seq_len"]
    queries = sizes.get("num_q_heads") or sizes["num_attention_heads"]
    keys = sizes.get("num_kv_heads") or sizes["num_key_value_heads"]
    size = (sizes.get("H") or sizes["hidden_size"]) // queries
    return tuple(leaf(1, tokens, count, size, dtype=sizes["dtype"]) for count in (queries, keys))


def llama4_rope(sizes: Sizes) -> Benchmark:
    (q, k), rotate = heads(sizes), function("llama4_rope", "LigerLlama4RopeFunction")
    angles = torch.randn(1, q.shape[1], q.shape[3] // 2, dtype=torch.complex64, device="cuda")
    if "num_q_heads" not in sizes:
        return usual(lambda: rotate(q, k, angles)[0], q)
    gradients = torch.randn_like(q), torch.randn_like(k)
    return Benchmark(
        lambda: rotate(q, k, angles),
        lambda both: torch.autograd.grad(both, (q, k), gradients, retain_graph=True),
    )


def qwen2vl_mrope(sizes: Sizes) -> Benchmark:
    q, k = (each.transpose(1, 2) for each in heads(sizes))
    tokens, size = q.shape[2:]
    cos, sin = (torch.randn(3, 1, tokens, size, dtype=q.dtype, device="cuda") for _ in range(2))
    sections = [size // 2 - 2 * (size * 3 // 16), size * 3 // 16, size * 3 // 16]
    rotate = function("qwen2vl_mrope", "LigerQwen2VLMRopeFunction")
    return usual(lambda: rotate(q, k, cos, sin, sections, 1)[0])


def group_norm(sizes: Sizes) -> Benchmark:
    channels, dtype = sizes.get("C") or sizes["hidden_size"], sizes["dtype"]
    x = leaf(sizes.get("M") or sizes["BT"] // sizes["H"], channels, sizes["H"], dtype=dtype)
    weight, bias = leaf(channels, dtype=dtype), leaf(channels, dtype=dtype)
    norm, groups = function("group_norm", "LigerGroupNormFunction"), channels // 4
    return usual(lambda: norm(x, weight, bias, channels, groups, sizes["eps"]), x)


def rows_of(sizes: Sizes) -> Tensor:
    return leaf(sizes.get("BT") or sizes["T"], sizes["hidden_size"], dtype=sizes["dtype"])


def sparsemax(sizes: Sizes) -> Benchmark:
    x = rows_of(sizes)
    return usual(lambda: function("sparsemax", "LigerSparsemaxFunction")(x, -1), x)


def dyt(sizes: Sizes) -> Benchmark:
    x, alpha = rows_of(sizes), leaf(1)
    gamma, beta = leaf(x.shape[1]), leaf(x.shape[1]) if sizes["beta"] else None
    return usual(lambda: function("dyt", "LigerDyTFunction")(x, alpha, gamma, beta), x)


def poly_norm(sizes: Sizes) -> Benchmark:
    x, weight, bias = rows_of(sizes), leaf(3), leaf()
    norm = function("poly_norm", "LigerPolyNormFunction")
    return usual(lambda: norm(x, weight, bias, sizes["eps"], True), x)


def fused_moe(sizes: Sizes) -> Benchmark:
    """The experts' weights are no leaves, so a backward pass goes on through their scaling."""
    tokens, experts, hidden, dtype = sizes["T"], sizes["E"], sizes["H"], sizes["dtype"]
    x, width = leaf(tokens, hidden, dtype=dtype), sizes["intermediate_dim"]
    gate_up = 0.02 * leaf(experts, 2 * width, hidden, dtype=dtype)
    down = 0.02 * leaf(experts, hidden, width, dtype=dtype)
    ids = torch.randn(tokens, experts).topk(sizes["K"]).indices.int().cuda()
    weights = leaf(*ids.shape, dtype=dtype)
    mix = function("fused_moe", "LigerFusedMoEFunction")
    return usual(lambda: mix(x, gate_up, down, ids, weights), x, weights)
