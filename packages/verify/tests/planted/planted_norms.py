"""Norms, with a bug for each kind of hard input and each clause of the contract."""

import torch
import triton
import triton.language as tl
from planting import inputs, variants
from torch import Tensor

from opstrata.core import op


@op("planted::rms_norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, cast_first: bool = False) -> Tensor:
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    if cast_first:
        normed = normed.to(x.dtype).float()
    return (normed * weight.float()).to(x.dtype)


@inputs(rms_norm, {"rows": 4, "width": 256})
def _(self, rows, width):
    return {"x": self.randn(rows, width), "weight": self.randn(width)}


@triton.jit
def rms_kernel(
    x, w, out, n, x_row, x_col, w_col, eps, CAST: tl.constexpr, BLOCK: tl.constexpr, V: tl.constexpr
):
    row = tl.program_id(1 if V == "rows_on_grid_y" else 0)
    if V != "int32_offsets":
        row = row.to(tl.int64)
    x += row * (n if V == "row_stride_assumed" else x_row)
    if V == "false_alignment_hint":
        x = tl.multiple_of(x, 4)
    step = 1 if V == "column_stride_assumed" else x_col
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n // BLOCK * BLOCK if V == "tail_dropped" and n > BLOCK else n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        if V == "load_unmasked":
            v = tl.where(at < n, tl.load(x + at * step), 0)
        else:
            v = tl.load(x + at * step, at < n, other=1 if V == "other_is_one" else 0)
        total += v * v if V == "squares_in_half" else v.to(tl.float32) * v.to(tl.float32)
    mean = tl.sum(total) / (tl.cdiv(n, BLOCK) * BLOCK if V == "mean_over_block" else n)
    if V == "eps_outside_root":
        scale = 1 / (tl.sqrt(mean) + eps)
    elif V == "one_over_sqrt":
        scale = 1 / tl.sqrt(mean + eps)
    else:
        scale = tl.rsqrt(mean + (1e-6 if V == "eps_ignored" else eps))
    for start in range(0, tl.minimum(n, 65536) if V == "width_capped" else n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(x + at * step, at < n).to(tl.float32) * scale
        if CAST and V != "cast_ignored":
            v = v.to(out.dtype.element_ty).to(tl.float32)
        v *= tl.load(w + at * (1 if V == "weight_stride_assumed" else w_col), at < n)
        if V == "truncates":
            v = (v.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        if V == "store_overlaps_next_row":
            tl.store(out + row * n + at, v, row * n + at < tl.num_programs(0) * n)
        elif V == "store_unmasked":
            tl.store(out + row * n + at, v)
        else:
            tl.store(out + row * n + at, v, at < (n - 1 if V == "last_unwritten" else n))


@variants(
    rms_norm,
    correct=["looped", "one_over_sqrt"],
    zero_rows_raise="error",
    mean_over_block="wrong values",
    tail_dropped="wrong values",
    width_capped="unwritten output",
    rows_on_grid_y="launch limit",
    row_stride_assumed="out of bounds|wrong values",
    column_stride_assumed="out of bounds|wrong values",
    weight_stride_assumed="out of bounds",
    leading_dims_merged="out of bounds|wrong values",
    false_alignment_hint="misaligned",
    int32_offsets="out of bounds",
    other_is_one="wrong values",
    eps_outside_root="wrong values",
    squares_in_half="wrong values@float16",
    eps_ignored="wrong values",
    cast_ignored="ignored option",
    truncates="biased rounding",
    load_unmasked="out of bounds",
    store_unmasked="overlapping writes|out of bounds",
    store_overlaps_next_row="overlapping writes",
    last_unwritten="unwritten output",
)
def _(variant, x, weight, eps, cast_first):
    assert x.is_cuda
    n = x.shape[-1]
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if variant == "leading_dims_merged" and x.ndim > 2:
        rows, count = x, x.numel() // n
    else:
        count = len(rows := x.reshape(-1, n))
    if variant == "zero_rows_raise":
        n = x.numel() // count
    grid = (1, count) if variant == "rows_on_grid_y" else (count,)
    block = min(triton.next_power_of_2(n), 4096)
    strides = *rows.stride()[-2:], weight.stride(0)
    rms_kernel[grid](rows, weight, out, n, *strides, eps, cast_first, block, variant)
    return out


_memory = {}


@variants(
    rms_norm,
    platform=None,
    correct=["reversed_sum", "in_float64"],
    scales_input_in_place="changed input",
    writes_past_its_output="out of bounds",
    ignores_storage_offset="wrong values",
    returns_float32="wrong dtype",
    squeezes_one_row="wrong shape",
    returns_column_major="wrong strides",
    reuses_its_output="state between calls",
    remembers_by_address="state between calls",
    remembers_weight="state between calls",
    differs_when_compiled="compiled",
)
def _(variant, x, weight, eps, cast_first):
    if variant == "ignores_storage_offset":
        aligned = x.storage_offset() // 8 * 8
        x = x.as_strided(x.shape, x.stride(), aligned)
    if variant == "remembers_weight":
        weight = _memory.setdefault(("weight", weight.data_ptr()), (weight, weight.clone()))[1]
    wide = x.double() if variant == "in_float64" else x.float()
    squares = wide.flip(-1).square().cumsum(-1)[..., -1:]
    normed = wide / (squares / x.shape[-1] + eps).sqrt()
    out = ((normed.to(x.dtype) if cast_first else normed) * weight.to(wide.dtype)).to(x.dtype)
    if variant == "scales_input_in_place":
        x.copy_(normed)
    elif variant == "writes_past_its_output" and out.numel():
        fresh = torch.empty(out.shape, dtype=out.dtype)
        fresh.as_strided((out.numel() + 1,), (1,)).zero_()
        return fresh.copy_(out)
    elif variant == "reuses_its_output":
        return _memory.setdefault((out.shape, out.dtype), out.contiguous()).copy_(out)
    elif variant == "remembers_by_address":
        return _memory.setdefault(x.data_ptr(), (x, out))[1].clone()
    elif variant == "differs_when_compiled" and not x.storage_offset():
        return out * 2
    return {
        "returns_float32": out.float(),
        "squeezes_one_row": out.squeeze(0),
        "returns_column_major": out.mT.contiguous().mT if out.ndim > 1 else out,
    }.get(variant, out)


@op("planted::add_layer_norm")
def add_layer_norm(
    x: Tensor, residual: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    normed = torch.nn.functional.layer_norm(total, total.shape[-1:])
    return (normed if bias is None else normed + bias).to(x.dtype), total.to(x.dtype)


@inputs(add_layer_norm, {"rows": 4, "width": 128})
def _(self, rows, width):
    x, residual = self.randn(rows, width), self.randn(rows, width)
    return {"x": x, "residual": residual, "bias": self.randn(width)}


@variants(
    add_layer_norm,
    platform=None,
    correct=["two_passes"],
    one_pass_variance="wrong values@float32",
    second_output_stale="wrong values",
    returns_its_input="aliasing",
    bias_required="error",
)
def _(variant, x, residual, bias):
    total = x.float() + residual.float()
    mean = total.mean(-1, keepdim=True)
    variance = (total - mean).square().mean(-1, keepdim=True)
    if variant == "one_pass_variance":
        variance = (total.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    out = (total - mean) * (variance + 1e-5).rsqrt()
    if bias is not None or variant == "bias_required":
        out += bias
    if variant == "returns_its_input" and not residual.any():
        return out.to(x.dtype), x.view_as(x)
    return out.to(x.dtype), x.clone() if variant == "second_output_stale" else total.to(x.dtype)
