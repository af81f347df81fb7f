"""Check TokenSpeed's ops for a dense model and a mixture of experts against torch on the CPU.

    python -m opstrata.emulator --gpu h100 --preset tokenspeed scripts/engines/run_tokenspeed.py

It needs tokenspeed-requirements.txt. Each op chooses its own kernel, which must be one in Triton.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace

import tokenspeed_kernel
import torch
from tokenspeed_kernel.ops import embedding, layernorm
from tokenspeed_kernel.ops.attention import mha
from tokenspeed_kernel.ops.sampling.triton import gumbel_sample_from_pools_generic
from torch import Tensor
from torch.nn import functional

from opstrata.emulator import current_gpu

# What the GPU gave, and what is right.
Pair = tuple[Tensor, Tensor]

TOKENS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, CHOSEN = 9, 256, 4, 2, 64, 8, 2
EPSILON = 1e-6


def random(*shape: int, scale: float = 1.0) -> Tensor:
    """In float32, with values that bfloat16 holds exactly."""
    return (torch.randn(shape) * scale).bfloat16().float()


def on_gpu(*tensors: Tensor) -> list[Tensor]:
    return [each.to("cuda", torch.bfloat16) for each in tensors]


def indices(values: list[int] | list[list[int]]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """One sequence's, each as [tokens, heads, size]."""
    by_head = (each.transpose(0, 1) for each in (q, k, v))
    result = functional.scaled_dot_product_attention(*by_head, is_causal=is_causal, enable_gqa=True)
    return result.transpose(0, 1)


def norm() -> Pair:
    x, weight = random(TOKENS, WIDTH), random(WIDTH)
    got = layernorm.rmsnorm(*on_gpu(x, weight), EPSILON)
    return got, functional.rms_norm(x, [WIDTH], weight, EPSILON)


def norm_with_residual() -> Pair:
    x, residual, weight = random(TOKENS, WIDTH), random(TOKENS, WIDTH), random(WIDTH)
    got = layernorm.rmsnorm(*on_gpu(x, weight), EPSILON, *on_gpu(residual))
    total = x + residual
    return torch.cat(got), torch.cat([functional.rms_norm(total, [WIDTH], weight, EPSILON), total])


def activation() -> Pair:
    x = random(TOKENS, 2 * WIDTH)
    return tokenspeed_kernel.silu_and_mul(*on_gpu(x)), swiglu(x)


def rotary_embedding() -> Pair:
    q, angles = random(TOKENS, HEADS, HEAD_SIZE), random(TOKENS, HEAD_SIZE // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=-1).cuda()
    positions = torch.arange(TOKENS, device="cuda")
    got, _ = embedding.apply_rope(positions, *on_gpu(q.flatten(1), q.flatten(1)), HEAD_SIZE, table)
    turned = torch.complex(*q.chunk(2, dim=-1)) * torch.exp(1j * angles).unsqueeze(1)
    return got, torch.cat([turned.real, turned.imag], dim=-1).flatten(1)


def prefill() -> Pair:
    tensors = [random(TOKENS, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    bounds = [0, 3, TOKENS]
    got = mha.mha_prefill(*on_gpu(*tensors), indices(bounds), bounds, max_seqlen=TOKENS - 3)
    sequences = zip(*(each.tensor_split([3]) for each in tensors), strict=True)
    return got, torch.cat([attend(q, k, v, is_causal=True) for q, k, v in sequences])


def decode() -> Pair:
    pages, length = [2, 0], 100
    q = random(1, HEADS, HEAD_SIZE)
    caches = [random(3, 64, KV_HEADS, HEAD_SIZE) for _ in range(2)]
    got = mha.mha_decode_with_kvcache(
        *on_gpu(q, *caches), indices([pages]), indices([length]), length, max_seqlen_q=1
    )
    k, v = (cache[pages].flatten(0, 1)[:length] for cache in caches)
    return got, attend(q, k, v, is_causal=False)


def routing() -> Pair:
    logits = torch.randn(TOKENS, EXPERTS)
    weights, experts = tokenspeed_kernel.moe_topk(
        logits.cuda(), CHOSEN, "softmax", "topk", renormalize=True, routed_scaling_factor=None
    )
    best = logits.topk(CHOSEN)
    return torch.cat([weights, experts]), torch.cat([best.values.softmax(-1), best.indices])


def experts() -> Pair:
    x, logits = random(TOKENS, WIDTH), torch.randn(TOKENS, EXPERTS)
    up, down = random(EXPERTS, 256, WIDTH, scale=0.06), random(EXPERTS, WIDTH, 128, scale=0.1)
    weights, chosen = logits.softmax(-1).topk(CHOSEN)
    plan = tokenspeed_kernel.moe_plan(
        "bf16",
        activation="silu",
        hidden=WIDTH,
        swiglu_form=None,
        activation_clamped=False,
        expert_id_repeats=False,
        fast_math=False,
        combine_order="rank",
    )
    layer = SimpleNamespace()
    layer.w13_weight, layer.w2_weight = on_gpu(up, down)
    got = tokenspeed_kernel.moe_apply(
        plan, *on_gpu(x), layer, None, weights.cuda(), chosen.int().cuda()
    )
    hidden = swiglu(torch.einsum("tw,tcmw->tcm", x, up[chosen]))
    return got, torch.einsum("tcm,tcwm,tc->tw", hidden, down[chosen], weights)


def sampling() -> Pair:
    """Among the best one token, which leaves nothing to chance."""
    logits, ones = torch.randn(TOKENS, 1000), torch.ones(TOKENS, device="cuda")
    rows = torch.arange(TOKENS, device="cuda")
    got = gumbel_sample_from_pools_generic(
        logits.cuda(),
        req_pool_indices=rows.int(),
        temperature_pool=ones,
        top_k_pool=ones.int(),
        top_p_pool=ones,
        seed_pool=rows,
        offsets_pool=rows,
        out=indices([0] * TOKENS),
    )
    return got.cpu() == logits.argmax(-1), torch.ones(TOKENS)


def passes(check: Callable[[], Pair]) -> bool:
    launches = current_gpu().launches
    before = len(launches)
    got, right = check()
    kernels = sorted({launch.kernel for launch in launches[before:]})
    is_close = torch.allclose(got.cpu().float(), right, rtol=0.02, atol=0.02)
    print(f"{check.__name__}: {'right' if is_close else 'WRONG'}, with the kernels {kernels}")
    return is_close and bool(kernels)


def main() -> int:
    torch.manual_seed(0)
    checks = [norm, norm_with_residual, activation, rotary_embedding, prefill, decode]
    checks += [routing, experts, sampling]
    results = [passes(check) for check in checks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
