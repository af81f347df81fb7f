"""Ops that have no generator, only one example call."""

import torch
import triton
import triton.language as tl
from planting import EXAMPLES, variants
from torch import Tensor
from torch.nn import functional

from opstrata.core import op

_rng = torch.Generator().manual_seed(0)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=_rng).to(dtype)


@op("planted::bias_act")
def bias_act(x: Tensor, bias: Tensor, act: str = "silu", limit: float | None = None) -> Tensor:
    """`act` is "silu", "softplus" or "none"."""
    y = x.float() + bias.float()
    y = functional.silu(y) if act == "silu" else functional.softplus(y) if act == "softplus" else y
    return (y if limit is None else y.clamp(-limit, limit)).to(x.dtype)


EXAMPLES[bias_act.name] = randn(64, 64), torch.zeros(64, dtype=torch.bfloat16)


@triton.jit
def bias_act_kernel(x, bias, out, total, rows, n, limit, ACT: tl.constexpr, V: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    inside = at <= total if V == "mask_off_by_one" else at < total
    column = at % (rows if V == "sizes_confused" else n)
    if V == "width_assumed_power_of_two":
        column = at & (n - 1)
    y = tl.load(x + at, inside).to(tl.float32)
    if V != "bias_forgotten":
        y += tl.load(bias + column, inside)
    if V == "limit_first" and limit is not None:
        y = tl.clamp(y, -limit, limit)
    if ACT == "silu":
        y = y * tl.exp(y) / (1 + tl.exp(y)) if V == "silu_overflows" else y * tl.sigmoid(y)
    elif ACT == "softplus":
        soft = tl.log(1 + tl.exp(y))
        y = soft if V == "softplus_overflows" else tl.where(y > 20, y, soft)
    if limit is not None:
        y = tl.minimum(y, limit)
    if limit is not None and V != "limit_one_sided":
        y = tl.maximum(y, -limit)
    if V == "tiny_flushed":
        y = tl.where(tl.abs(y) < 1e-6, 0, y)
    tl.store(out + at, y, inside)


@variants(
    bias_act,
    correct=["flat"],
    mask_off_by_one="out of bounds",
    sizes_confused="wrong values|out of bounds",
    width_assumed_power_of_two="wrong values",
    bias_forgotten="wrong values",
    limit_first="wrong values",
    limit_one_sided="wrong values",
    silu_overflows="wrong values",
    softplus_overflows="wrong values",
    tiny_flushed="wrong values",
    output_keeps_strides="wrong values",
    bias_assumed_dense="out of bounds",
)
def _(variant, x, bias, act, limit):
    out = torch.empty_like(x) if variant == "output_keeps_strides" else x.new_empty(x.shape)
    bias = bias if variant == "bias_assumed_dense" else bias.contiguous()
    sizes = x.numel(), len(x), x.shape[-1]
    grid = (triton.cdiv(x.numel(), 1024),)
    bias_act_kernel[grid](x.contiguous(), bias, out, *sizes, limit, act, variant)
    return out


@op("planted::token_loss")
def token_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return functional.cross_entropy(
        logits.float(), targets, reduction="none", label_smoothing=smoothing
    )


EXAMPLES[token_loss.name] = randn(5, 96, dtype=torch.float16), torch.tensor([3, -100, 95, 0, 40])


@triton.jit
def loss_kernel(x, targets, out, n, smoothing, BLOCK: tl.constexpr, V: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    target = tl.load(targets + row)
    if target < 0:
        if V != "ignored_row_unwritten":
            tl.store(out + row, 0.0)
        return
    v = tl.load(x + row * n + at, at < n, other=-float("inf")).to(tl.float32)
    top = tl.max(v)
    total = tl.log(tl.sum(tl.exp(v - top))) + top
    if V == "total_in_half":
        total = total.to(tl.float16).to(tl.float32)
    loss = total - tl.load(x + row * n + target)
    if smoothing > 0:
        mean = tl.sum(tl.where(at < n, v, 0)) / (n - 1 if V == "smooths_over_the_others" else n)
        loss = (1 - smoothing) * loss + smoothing * (total - mean)
    if V == "uses_logits_as_scratch":
        tl.store(x + row * n + at, v - top, at < n)
    tl.store(out + row, loss)


@variants(
    token_loss,
    correct=["one_block"],
    ignored_row_unwritten="unwritten output",
    total_in_half="wrong values",
    smooths_over_the_others="wrong values",
    uses_logits_as_scratch="changed input",
)
def _(variant, logits, targets, smoothing):
    out, n = logits.new_empty(len(logits), dtype=torch.float32), logits.shape[1]
    tensors = logits.contiguous(), targets.contiguous(), out
    loss_kernel[(len(logits),)](*tensors, n, smoothing, triton.next_power_of_2(n), variant)
    return out


@op("planted::running_sum", mutates_args=["carry"])
def running_sum(x: Tensor, carry: Tensor) -> Tensor:
    sums = x.float().cumsum(-1) + carry[:, None]
    carry.copy_(sums[:, -1])
    return sums.to(x.dtype)


EXAMPLES[running_sum.name] = randn(4, 48), randn(4, dtype=torch.float32)
_scratch = {}


@variants(
    running_sum,
    platform=None,
    correct=["in_chunks"],
    carry_rounded="wrong values",
    chunk_carry_lost="wrong values",
    updates_a_copy="wrong values",
    scratch_only_grows="wrong values",
    scratch_never_cleared="state between calls|wrong values",
)
def _(variant, x, carry):
    carry = carry.contiguous() if variant == "updates_a_copy" else carry
    if variant == "scratch_only_grows":
        held = _scratch.get(len(x))
        if held is None or held.shape[1] < x.shape[1]:
            held = _scratch[len(x)] = x.new_zeros(len(x), x.shape[1])
        held[:, : x.shape[1]] = x
        return running_sum.reference(held, carry)[:, : x.shape[1]].clone(
            memory_format=torch.contiguous_format
        )
    total, parts = carry[:, None].clone(), []
    if variant == "scratch_never_cleared":
        total += _scratch.get((variant, x.shape), 0)
    for chunk in x.float().split(512, -1):
        start = carry[:, None] if variant == "chunk_carry_lost" and len(parts) > 1 else total
        parts.append(chunk.cumsum(-1) + start)
        total = parts[-1][:, -1:]
    _scratch[variant, x.shape] = total
    carry.copy_(total[:, 0].to(x.dtype) if variant == "carry_rounded" else total[:, 0])
    return torch.cat(parts, -1).to(x.dtype).contiguous()


@op("planted::attend")
def attend(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None
) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


EXAMPLES[attend.name] = tuple(randn(2, 24, 32, dtype=torch.float16) for _ in "qkv")


@variants(
    attend,
    platform=None,
    correct=["blockwise", "halves_merged"],
    diagonal_masked_when_long="wrong values",
    mask_too_weak="wrong values",
    padded_keys_count="wrong values",
    default_scale_from_padded_size="wrong values",
    merge_ignores_maxima="wrong values",
)
def _(variant, q, k, v, causal, scale):
    length, size = q.shape[-2:]
    if scale is None:
        padded = variant == "default_scale_from_padded_size"
        scale = (triton.next_power_of_2(size) if padded else size) ** -0.5
    scores = q.float() @ k.float().mT * scale
    if causal:
        at = torch.arange(length)
        hidden = at > at[:, None]
        if variant == "diagonal_masked_when_long":
            hidden |= (at == at[:, None]) & (at % 64 == 0) & (at > 0)
        scores = scores.masked_fill(hidden, -1e4 if variant == "mask_too_weak" else -torch.inf)
    if variant == "padded_keys_count":
        scores, v = (
            functional.pad(scores, (0, -length % 8)),
            functional.pad(v, (0, 0, 0, -length % 8)),
        )
    if "merge" not in variant or not scores.numel():
        return (scores.softmax(-1).to(v.dtype).float() @ v.float()).to(q.dtype)
    tops, totals, parts = [], [], []
    for part, values in zip(scores.split(64, -1), v.split(64, -2), strict=True):
        tops.append(part.amax(-1, keepdim=True).clamp(min=-1e38))
        totals.append((part - tops[-1]).exp().sum(-1, keepdim=True))
        parts.append((part - tops[-1]).exp().to(v.dtype).float() @ values.float())
    top = torch.stack(tops)
    weight = 1 if variant == "merge_ignores_maxima" else (top - top.amax(0)).exp()
    return ((torch.stack(parts) * weight).sum(0) / (torch.stack(totals) * weight).sum(0)).to(
        q.dtype
    )
