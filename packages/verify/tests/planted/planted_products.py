"""Matrix products, reductions, scans and routing."""

import torch
import triton
import triton.language as tl
from planting import inputs, variants
from torch import Tensor

from opstrata.core import op


@op("planted::linear")
def linear(a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    product = alpha * (a.float() @ b.float())
    return (product if bias is None else product + bias.float()).to(a.dtype)


@inputs(linear, {"m": 32, "k": 64, "n": 32})
def _(self, m, k, n):
    return {"a": self.randn(m, k), "b": self.randn(k, n), "bias": self.randn(n)}


@triton.autotune([triton.Config({"K": 64}), triton.Config({"K": 128})], key=["k"])
@triton.jit
def linear_kernel(a, b, bias, out, m, n, k, sa, sb, alpha, K: tl.constexpr, V: tl.constexpr):
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, 64)
    if V == "tiles_assumed_square":
        across = tl.cdiv(m, 64)
    rows, columns = tile // across * 64 + tl.arange(0, 64), tile % across * 64 + tl.arange(0, 64)
    total = tl.zeros([64, 64], tl.float32)
    splits = tl.num_programs(1)
    for start in range(tl.program_id(1) * K, k, (64 if V == "one_config_wrong" else K) * splits):
        inner = start + tl.arange(0, K)
        left = a + rows[:, None] % m * sa[0] + inner * sa[1]
        right = b + inner[:, None] * sb[0] + columns % n * sb[1]
        if V == "other_omitted":
            x, y = tl.load(left, inner < k), tl.load(right, inner[:, None] < k)
        else:
            x, y = tl.load(left, inner < k, other=0), tl.load(right, inner[:, None] < k, other=0)
        if V == "operands_in_float16":
            x, y = x.to(tl.float16), y.to(tl.float16)
        total += tl.dot(x, y, input_precision="ieee")
        if V == "accumulates_in_half":
            total = total.to(x.dtype).to(tl.float32)
    if bias is not None and V == "alpha_scales_bias":
        total += tl.load(bias + columns % n)
    total *= alpha
    if bias is not None and V != "alpha_scales_bias":
        once = tl.program_id(1) == 0 or V == "bias_in_each_split"
        total += tl.load(bias + columns % n, once, other=0)
    place, inside = out + rows[:, None] * n + columns, (rows[:, None] < m) & (columns < n)
    if splits == 1:
        tl.store(place, total, inside)
    elif V == "splits_add_without_atomics":
        tl.store(place, tl.load(place, inside) + total, inside)
    else:
        tl.atomic_add(place, total, inside)


@variants(
    linear,
    correct=["tiled", "split_with_atomics"],
    tiles_assumed_square="unwritten output",
    one_config_wrong="wrong values",
    other_omitted="undefined values",
    operands_in_float16="wrong values@float32",
    accumulates_in_half="wrong values",
    alpha_scales_bias="wrong values",
    bias_in_each_split="wrong values",
    splits_add_without_atomics="race",
    split_output_not_zeroed="wrong values|unwritten output",
    split_tuned_without_reset="wrong values",
)
def _(variant, a, b, bias, alpha):
    if a.ndim != 2:
        raise ValueError("a must be a matrix")
    (m, k), n = a.shape, b.shape[1]
    splits = 2 if "split" in variant and k > 256 else 1
    out = a.new_empty(m, n, dtype=torch.float32)
    if splits > 1 and variant != "split_output_not_zeroed":
        out.zero_()
    tensors = a, b, None if bias is None else bias.contiguous(), out
    kernel, block = linear_kernel, {}
    if splits > 1 and variant != "split_tuned_without_reset":
        kernel, block = linear_kernel.fn, {"K": 64}
    grid = triton.cdiv(m, 64) * triton.cdiv(n, 64), splits
    kernel[grid](*tensors, m, n, k, a.stride(), b.stride(), alpha, V=variant, **block)
    return out.to(a.dtype)


@op("planted::route")
def route(logits: Tensor, top: int = 2, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    weights, experts = logits.float().softmax(-1).topk(top)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()


@inputs(route, {"tokens": 8, "experts": 16})
def _(self, tokens, experts):
    return {"logits": self.randn(tokens, experts)}


@variants(
    route,
    platform=None,
    correct=["ties_go_last", "picks_before_softmax"],
    chosen_masked_with_zero="wrong values",
    always_renormalizes="wrong values",
    experts_in_8_bits="wrong values",
    tie_repeats_an_expert="wrong values",
)
def _(variant, logits, top, renormalize):
    shares = logits.float().softmax(-1)
    left, picks = logits.to(torch.float32, copy=True).clamp(min=-3e38), []
    for _ in range(top):
        last = left.shape[-1] - 1 - left.flip(-1).argmax(-1, keepdim=True)
        picks.append(last if variant == "ties_go_last" else left.argmax(-1, keepdim=True))
        left.scatter_(-1, picks[-1], 0 if variant == "chosen_masked_with_zero" else -torch.inf)
    experts = torch.cat(picks, -1) if picks else logits.new_zeros(*logits.shape[:-1], 0).long()
    weights = shares.gather(-1, experts)
    if variant == "tie_repeats_an_expert":
        experts = (shares[..., None, :] == weights[..., None]).int().argmax(-1)
    if renormalize or variant == "always_renormalizes":
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, (experts.to(torch.int8) if variant == "experts_in_8_bits" else experts).int()


@op("planted::int8")
def int8(x: Tensor, scale: float = 0.05) -> Tensor:
    return (x.float() / scale).round().clamp(-128, 127).to(torch.int8)


@inputs(int8, {"count": 1024})
def _(self, count):
    return {"x": self.randn(count)}


@variants(
    int8,
    platform=None,
    correct=["times_reciprocal", "half_away_from_zero"],
    cast_truncates="wrong values",
    wraps="wrong values",
    symmetric_clamp="wrong values",
    negative_rounding="wrong values",
)
def _(variant, x, scale):
    q = x.float() * (1 / scale)
    q = {
        "half_away_from_zero": (q + 0.5 * q.sign()).trunc(),
        "cast_truncates": q.trunc(),
        "negative_rounding": (q + 0.5).trunc(),
    }.get(variant, q.round())
    low = -127 if variant == "symmetric_clamp" else -128
    return (q.int() if variant == "wraps" else q.clamp(low, 127)).to(torch.int8)


@op("planted::count")
def count(ids: Tensor, bins: int) -> Tensor:
    counts = ids.new_zeros(ids.shape[0], bins + 1)
    return counts.scatter_add_(1, ids.where(ids >= 0, bins), torch.ones_like(ids))[:, :bins]


@inputs(count, {"rows": 3, "length": 40, "bins": 30})
def _(self, rows, length, bins):
    return {"ids": torch.randint(-1, bins, (rows, length), generator=self.rng), "bins": bins}


@triton.jit
def count_kernel(ids, out, length, bins, V: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * 256 + tl.arange(0, 256)
    token = tl.load(ids + row * length + at, at < length, other=0 if V == "tail_counts" else -1)
    place = out + row * bins + token
    if V == "not_atomic":
        tl.store(place, tl.load(place, token >= 0, other=0) + 1, token >= 0)
    else:
        tl.atomic_add(place, 1, token >= (-1 if V == "padding_counts" else 0))


@variants(
    count,
    correct=["atomic"],
    tail_counts="wrong values",
    not_atomic="wrong values|race",
    padding_counts="out of bounds|wrong values",
    grid_rounded_down="wrong values",
)
def _(variant, ids, bins):
    out, length = ids.new_zeros(len(ids), bins), ids.shape[1]
    blocks = max(length // 256, 1) if variant == "grid_rounded_down" else triton.cdiv(length, 256)
    count_kernel[len(ids), blocks](ids.contiguous(), out, length, bins, variant)
    return out
