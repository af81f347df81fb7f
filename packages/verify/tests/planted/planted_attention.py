"""Ops with indices: attention over a paged cache, the write to that cache, and rope."""

import math

import torch
import triton
import triton.language as tl
from planting import inputs, variants
from torch import Tensor

from opstrata.core import op


@op("planted::decode")
def decode(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, window: int | None = None
) -> Tensor:
    if window is not None and window < 1:
        raise ValueError("window must be positive")
    out, group = torch.zeros(q.shape, dtype=q.dtype), q.shape[1] // k.shape[2]
    for row, length in enumerate(lengths.tolist()):
        seen = slice(max(length - (window or length), 0), length)
        keys, values = (
            cache[table[row]].flatten(0, 1)[seen].float().repeat_interleave(group, 1)
            for cache in (k, v)
        )
        scores = torch.einsum("hd,thd->ht", q[row].float(), keys) / math.sqrt(q.shape[2])
        out[row] = torch.einsum("ht,thd->hd", scores.softmax(-1), values)
    return out


@inputs(decode, {"batch": 3, "kv_heads": 2, "group": 2, "size": 32, "context": 40})
def _(self, batch, kv_heads, group, size, context):
    each = -(-context // 8)
    table = torch.randperm(batch * each, generator=self.rng).view(batch, each)
    lengths = torch.linspace(context, 0, batch).int()
    k, v = (self.randn(batch * each, 8, kv_heads, size) for _ in "kv")
    unused = torch.arange(each * 8).view(each, 8) >= lengths[:, None, None]
    v[table] = v[table].masked_fill(unused[..., None, None], math.nan)
    return {
        "q": self.randn(batch, kv_heads * group, size),
        "k": k,
        "v": v,
        "table": table,
        "lengths": lengths,
    }


@triton.jit
def decode_kernel(
    q, k, v, table, lengths, out, window, scale, heads, group, size, each,
    GROUP: tl.constexpr, SIZE: tl.constexpr, V: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    member, dim = tl.arange(0, GROUP), tl.arange(0, SIZE)
    mine = member * heads + head if V == "heads_interleaved" else head * group + member
    place = (row * heads * group + mine[:, None]) * size + dim
    real = (member[:, None] < group) & (dim < size)
    query = tl.load(q + place, real, other=0)
    if V == "query_scaled_first":
        query, scale = (query * scale).to(query.dtype), 1.0
    length = tl.load(lengths + row)
    first = tl.maximum(length - window - (V == "window_too_long"), 0)
    top, total = tl.full([GROUP], -float("inf"), tl.float32), tl.zeros([GROUP], tl.float32)
    result = tl.zeros([GROUP, SIZE], tl.float32)
    for start in range(first, length, 64):
        at = start + tl.arange(0, 64)
        seen = at < length
        page = tl.load(table + row * each + at // 8, at < each * 8, other=0)
        if V == "pages_in_order":
            page = row * each + at // 8
        slots = ((page * 8 + at % 8)[:, None] * heads + head) * size + dim
        keys = tl.load(k + slots, seen[:, None] & (dim < size), other=0)
        loaded = at < each * 8 if V == "unused_slots_loaded" else seen
        values = tl.load(v + slots, loaded[:, None] & (dim < size), other=0)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        if V == "scores_in_half":
            scores = scores.to(query.dtype).to(tl.float32)
        scores = tl.where(seen, scores * scale, -float("inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp(scores - new[:, None]), tl.exp(top - new)
        total, top = total * decay + tl.sum(p, 1), new
        if V != "result_not_rescaled":
            result *= decay[:, None]
        result += tl.dot(p.to(values.dtype), values, input_precision="ieee")
    if V != "empty_sequence_is_nan":
        total = tl.where(total == 0, 1, total)
    tl.store(out + place, result / total[:, None], real)


@variants(
    decode,
    correct=["probabilities_rounded", "query_scaled_first"],
    # Larger blocks do not fit in shared memory.
    when=lambda q, k, *others: q.shape[1] <= 128 * k.shape[2] and q.shape[2] <= 128,
    heads_interleaved="wrong values",
    window_too_long="wrong values",
    pages_in_order="wrong values",
    unused_slots_loaded="wrong values",
    scores_in_half="wrong values|imprecise@float16",
    result_not_rescaled="wrong values",
    empty_sequence_is_nan="wrong values",
)
def _(variant, q, k, v, table, lengths, window):
    tensors = [tensor.contiguous() for tensor in (q, k, v, table, lengths)]
    out, heads, size = q.new_empty(q.shape), k.shape[2], q.shape[2]
    sizes = heads, q.shape[1] // heads, size, table.shape[1]
    blocks = (max(triton.next_power_of_2(n), 16) for n in sizes[1:3])
    decode_kernel[len(q), heads](
        *tensors, out, window or 2**30, size**-0.5, *sizes, *blocks, variant
    )
    return out


@op("planted::store", mutates_args=["cache"])
def store(rows: Tensor, cache: Tensor, slots: Tensor) -> None:
    kept = slots >= 0
    cache[slots[kept]] = rows[kept]


@inputs(store, {"tokens": 5, "width": 64})
def _(self, tokens, width):
    slots = torch.randperm(2 * tokens + 1, generator=self.rng)[:tokens]
    slots[1::3] = -1
    return {
        "rows": self.randn(tokens, width),
        "cache": self.randn(2 * tokens + 1, width),
        "slots": slots,
    }


@triton.jit
def store_kernel(rows, cache, slots, n, r, c, s, BLOCK: tl.constexpr, V: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(slots + token * (1 if V == "slots_assumed_dense" else s))
    if V == "padding_goes_to_slot_zero":
        slot = tl.maximum(slot, 0)
    if V == "slot_in_32_bits":
        slot = slot.to(tl.int32)
    if V == "padding_not_skipped" or slot >= (V == "slot_zero_skipped"):
        values = tl.load(rows + token * r[0] + at * r[1], at < n)
        if V == "through_float16":
            values = values.to(tl.float16)
        tl.store(cache + slot * c[0] + at * c[1], values, at < n)


@variants(
    store,
    correct=["by_rows"],
    padding_not_skipped="out of bounds",
    padding_goes_to_slot_zero="wrong values|overlapping writes",
    slot_zero_skipped="wrong values",
    slots_assumed_dense="out of bounds",
    slot_in_32_bits="out of bounds",
    through_float16="wrong values",
)
def _(variant, rows, cache, slots):
    n, strides = rows.shape[1], (rows.stride(), cache.stride(), slots.stride(0))
    store_kernel[(len(rows),)](rows, cache, slots, n, *strides, triton.next_power_of_2(n), variant)


_tables = {}


@op("planted::rope")
def rope(x: Tensor, positions: Tensor, base: float = 10000.0, interleaved: bool = False) -> Tensor:
    half = x.shape[-1] // 2
    angles = (positions[:, None].float() * base ** (torch.arange(half) / -half))[:, None]
    a, b = x.float().unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(-2 + interleaved)
    turned = [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()]
    return torch.stack(turned, -2 + interleaved).flatten(-2).to(x.dtype)


@inputs(rope, {"tokens": 4, "heads": 2, "size": 32})
def _(self, tokens, heads, size):
    positions = torch.randint(4096, (tokens,), generator=self.rng)
    return {"x": self.randn(tokens, heads, size), "positions": positions}


@variants(
    rope,
    platform=None,
    correct=["by_exp_and_log", "in_the_inputs_dtype"],
    positions_in_half="wrong values",
    table_cached_by_size="wrong values|state between calls",
    pairs_always_halves="wrong values",
)
def _(variant, x, positions, base, interleaved):
    half = x.shape[-1] // 2
    rates = (torch.arange(half) * (-math.log(base) / half)).exp()
    if variant == "table_cached_by_size":
        rates = _tables.setdefault(half, rates)
    angles = (
        positions.to(x.dtype if variant == "positions_in_half" else torch.float32)[:, None, None]
        * rates
    )
    dtype = x.dtype if variant == "in_the_inputs_dtype" else torch.float32
    cos, sin, out = angles.cos().to(dtype), angles.sin().to(dtype), x.new_empty(x.shape)
    first, second = slice(0, half), slice(half, None)
    if interleaved and variant != "pairs_always_halves":
        first, second = slice(0, None, 2), slice(1, None, 2)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out
