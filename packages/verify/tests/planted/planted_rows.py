"""Softmax, activations and quantisation."""

import torch
import triton
import triton.language as tl
from planting import inputs, variants
from torch import Tensor
from torch.nn import functional

from opstrata.core import op


@op("planted::softmax")
def softmax(x: Tensor, temperature: float = 1.0) -> Tensor:
    return (x.float() / temperature).softmax(-1).to(x.dtype)


@inputs(softmax, {"batch": 3, "vocab": 1000})
def _(self, batch, vocab):
    return {"x": self.randn(batch, vocab)}


@triton.jit
def softmax_kernel(x, out, n, x_row, x_col, heat, BLOCK: tl.constexpr, V: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * x_row
    top = 0.0 if V == "max_starts_at_zero" or V == "no_max" else -float("inf")
    total = 0.0
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(
            x + at * x_col, at < n, other=-1e4 if V == "padding_is_finite" else -float("inf")
        )
        v = v.to(tl.float32) / heat
        if V == "logits_rounded":
            v = v.to(x.dtype.element_ty).to(tl.float32)
        new = top if V == "no_max" else tl.maximum(top, tl.max(v))
        safe = new if V == "masked_block_is_nan" else tl.where(new == -float("inf"), 0, new)
        total = total * (1 if V == "sum_not_rescaled" else tl.exp(top - safe))
        total += tl.sum(tl.exp(v - safe))
        top = new
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(x + at * x_col, at < n).to(tl.float32)
        if V == "exp2":
            p = tl.exp2(v * (1.4426950408889634 / heat) - top * 1.4426950408889634) * (1 / total)
        elif V == "logits_rounded":
            p = tl.exp((v / heat).to(x.dtype.element_ty) - top) / total
        else:
            p = tl.exp(v / heat - top) / total
        if V == "zeros_when_wide":
            p = tl.where(n > 30000, 0, p)
        tl.store(out + row * n + at, p, at < n)


@variants(
    softmax,
    correct=["online", "exp2"],
    no_max="wrong values",
    max_starts_at_zero="wrong values",
    padding_is_finite="wrong values",
    sum_not_rescaled="wrong values",
    masked_block_is_nan="wrong values",
    zeros_when_wide="wrong values@float16",
    logits_rounded="wrong values",
)
def _(variant, x, temperature):
    rows, out = x.reshape(-1, x.shape[-1]), x.new_empty(x.shape)
    block = min(triton.next_power_of_2(x.shape[-1]), 4096)
    softmax_kernel[(len(rows),)](
        rows, out, x.shape[-1], *rows.stride(), temperature, block, variant
    )
    return out


@op("planted::geglu")
def geglu(x: Tensor, approximate: str = "none") -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (functional.gelu(gate, approximate=approximate) * up).to(x.dtype)


@inputs(geglu, {"rows": 4, "half": 96})
def _(self, rows, half):
    return {"x": self.randn(rows, 2 * half)}


@variants(
    geglu,
    platform=None,
    correct=["by_erf_and_sigmoid", "rounded_before_the_product"],
    always_tanh="wrong values",
    tanh_ignored="wrong values",
    tanh_overflows="wrong values",
    halves_swapped="wrong values",
    short_constant="wrong values|imprecise@float32",
)
def _(variant, x, approximate):
    gate, up = x.float().chunk(2, -1)[:: -1 if variant == "halves_swapped" else 1]
    inner = (0.798 if variant == "short_constant" else 0.7978845608) * (gate + 0.044715 * gate**3)
    if variant == "always_tanh" or (approximate == "tanh" and variant != "tanh_ignored"):
        grown = (2 * inner).exp()
        tanh = (
            (grown - 1) / (grown + 1)
            if variant == "tanh_overflows"
            else 2 * (2 * inner).sigmoid() - 1
        )
        active = 0.5 * gate * (1 + tanh)
    else:
        active = 0.5 * gate * (1 + (gate * 0.5**0.5).erf())
    return ((active.to(x.dtype) if variant == "rounded_before_the_product" else active) * up).to(
        x.dtype
    )


@op("planted::quantize")
def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-8)
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@inputs(quantize, {"rows": 4, "width": 128})
def _(self, rows, width):
    return {"x": self.randn(rows, width)}


@triton.jit
def quantize_kernel(x, data, scales, n, x_row, x_col, BLOCK: tl.constexpr, V: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    v = tl.load(x + row * x_row + at * x_col, at < n, other=0).to(tl.float32)
    scale = tl.max(v if V == "max_without_abs" else tl.abs(v)) / (240 if V == "amd_range" else 448)
    if V != "no_floor":
        scale = tl.maximum(scale, 1e-8)
    if V == "scale_in_half":
        scale = scale.to(tl.bfloat16).to(tl.float32)
    q = v * (1 / scale) if V == "by_reciprocal" else v / scale
    if V == "ties_fall_outward":
        q *= 1 + 2.0**-22
    q = q.to(tl.float8e4nv, fp_downcast_rounding="rtz" if V == "truncates" else "rtne")
    tl.store(data + row * n + at, q, at < n)
    tl.store(scales + row, 1 / scale if V == "scale_inverted" else scale)


@variants(
    quantize,
    correct=["by_reciprocal", "ties_fall_outward"],
    max_without_abs="wrong values",
    amd_range="wrong values",
    no_floor="wrong values",
    scale_in_half="wrong values",
    truncates="wrong values|biased rounding",
    scale_inverted="wrong values",
)
def _(variant, x):
    rows, n = x.reshape(-1, x.shape[-1]), x.shape[-1]
    data = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    block = triton.next_power_of_2(n)
    quantize_kernel[(len(rows),)](rows, data, scales, n, *rows.stride(), block, variant)
    return data, scales
