# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Decode attention. A long sequence is split, and a second launch then joins the splits.

The products are transposed, with tokens along the rows and a KV head's query heads along the
columns. Hopper's `wgmma` needs 64 rows, which a few query heads could not fill.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._attention.splits import (
    FINISHED,
    MOST_SPLITS,
    SPLITS_PER_STEP,
    join_kernel,
    precision_of,
    tanh,
)
from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    multiprocessors,
    power_of_two,
    safe_shift,
)
from opstrata.platforms import Platform, get_platform


class _Step(NamedTuple):
    """The load of page numbers takes two stages, so with fewer than five none is fetched ahead."""

    tokens: int
    warps: int
    stages: int


# By element size and head size.
_STEPS = {
    (2, 64): Table(
        "paged_attention.64",
        _Step(64, 4, 5),
        [_Step(128, 4, 5), _Step(64, 4, 7)],
        amd=_Step(64, 4, 1),
    ),
    (2, 128): Table(
        "paged_attention.128",
        _Step(64, 4, 5),
        [_Step(64, 4, 3)],
        b200=_Step(32, 4, 5),  # More programs fit at once, and hide each other's waits.
        amd=_Step(64, 4, 1),
    ),
    (2, 256): Table("paged_attention.256", _Step(32, 4, 5), amd=_Step(32, 4, 1)),
    (4, 64): Table("paged_attention.float32.64", _Step(32, 8, 1)),
    (4, 128): Table("paged_attention.float32.128", _Step(32, 8, 1)),
    (4, 256): Table("paged_attention.float32.256", _Step(16, 8, 1)),
}
_HEADS = 16  # query heads in a program; the least that every target's `tl.dot` takes
_SHORTEST_SPAN = 32  # tokens in a split
_SPAN_ON_A_FULL_GPU = 2048  # Then splits serve only to even out the lengths of the sequences.
_PROGRAMS_PER_MULTIPROCESSOR = 16  # Several waves, so that the last and partial one matters little.


def launch(
    gpu: Gpu,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    out = gpu.empty(query.shape, query.dtype)
    if not out.numel():
        return out
    (batch, heads, size), (pages, page_size, kv_heads, _) = query.shape, key_cache.shape
    group, capacity = heads // kv_heads, page_table.shape[1] * page_size
    window = capacity if window is None else min(window, capacity)
    platform = get_platform(query.device)
    tile = _tile(group, size, query.element_size(), platform)

    # The lengths are on the device, so the grid allows for the longest that the table can hold.
    programs = batch * kv_heads * cdiv(group, _HEADS)
    wanted = cdiv(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(platform), programs)
    # Long splits leave little to join, but an idle multiprocessor costs more than that.
    span, to_fill = _least_span(group), power_of_two(cdiv(multiprocessors(platform), programs))
    if window // span < to_fill:
        span, wanted = _SHORTEST_SPAN, to_fill
    elif programs >= 2 * multiprocessors(platform):
        span = _SPAN_ON_A_FULL_GPU
    splits = max(min(wanted, window // span, MOST_SPLITS), 1)
    joined = batch if splits > 1 else 0
    sums = gpu.empty((joined, heads, splits, size), torch.float32)
    statistics = gpu.empty((joined, heads, splits, 2), torch.float32)
    gpu.launch(
        attend_kernel,
        (programs, splits),
        query,
        key_cache,
        value_cache,
        page_table,
        seq_lens,
        out,
        sums,
        statistics,
        query.stride(),
        key_cache.stride(),
        value_cache.stride(),
        *page_table.stride(),
        seq_lens.stride(0),
        pages,
        capacity,
        window,
        span,
        float(scale),
        None if soft_cap is None else float(soft_cap),
        page_size,
        kv_heads,
        **tile,
    )
    joining = sums, statistics, out, splits, size, tile["BLOCK"], MOST_SPLITS, SPLITS_PER_STEP
    if splits > 1:
        gpu.launch(join_kernel, (batch * heads,), *joining)
    else:
        gpu.compile(join_kernel, *joining)
    return out


def _least_span(group: int) -> int:
    """The tokens in a split whose partial result is at most 1/32 of the cache that it reads."""
    return 64 * min(max(power_of_two(group), 4), _HEADS)


def _tile(group: int, size: int, itemsize: int, platform: Platform) -> Mapping[str, object]:
    block = max(power_of_two(size), 16)
    tokens, warps, stages = _STEPS[itemsize, max(block, 64)].row(platform)
    return {
        "GROUP": group,
        "SIZE": size,
        "HEADS": _HEADS,
        "GRAIN": _SHORTEST_SPAN,
        "TOKENS": tokens,
        "BLOCK": block,
        "PRECISION": precision_of(itemsize, block, platform),
        "num_warps": warps,
        "num_stages": stages,
    }


@triton.jit(
    do_not_specialize=[
        "table_row",
        "table_column",
        "lens_stride",
        "pages",
        "capacity",
        "window",
        "least_span",
    ],
    do_not_specialize_on_alignment=["page_table", "seq_lens"],
)
def attend_kernel(
    query,
    key_cache,
    value_cache,
    page_table,
    seq_lens,
    out,
    sums,
    statistics,
    query_strides,
    key_strides,
    value_strides,
    table_row,
    table_column,
    lens_stride,
    pages,
    capacity,
    window,
    least_span,
    scale,
    soft_cap,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    GRAIN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, kv_head = program // (PARTS * KV_HEADS), program // PARTS % KV_HEADS
    member = program % PARTS * HEADS + tl.arange(0, HEADS)
    head, has_head = kv_head * GROUP + member, member < GROUP
    feature = tl.arange(0, BLOCK).to(tl.int64)
    has_feature = feature < SIZE

    # Each sequence divides its own length, so ragged batches and long tables stay balanced.
    length = tl.load(seq_lens + sequence * lens_stride)
    length = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
    reach = tl.minimum(length, window).to(tl.int32)
    span = tl.maximum(tl.cdiv(reach, splits * GRAIN) * GRAIN, least_span)
    is_split = reach > span
    if (split > 0) & ~is_split:
        return
    first = length - reach + split * span
    end = tl.minimum(first + span, length)

    query += sequence * query_strides[0] + head[:, None] * query_strides[1]
    query_mask = has_head[:, None] & has_feature[None, :]
    queries = tl.load(query + feature[None, :] * query_strides[2], mask=query_mask, other=0.0)
    key_cache += kv_head * key_strides[2] + feature[None, :] * key_strides[3]
    value_cache += kv_head * value_strides[2] + feature[None, :] * value_strides[3]
    page_table += sequence * table_row

    peak = tl.full((HEADS,), -float("inf"), tl.float32)
    # Summed over tokens after the loop, which saves a reduction across warps in each step.
    totals = tl.zeros((TOKENS, HEADS), tl.float32)
    weighted = tl.zeros((BLOCK, HEADS), tl.float32)
    for start in range(first, end, TOKENS):
        token = start + tl.arange(0, TOKENS)
        entry, row = (token // PAGE_SIZE).to(tl.int64), (token % PAGE_SIZE).to(tl.int64)
        page = tl.load(page_table + entry * table_column, mask=token < end, other=0).to(tl.int64)
        seen = ((token < end) & (page >= 0) & (page < pages))[:, None]
        mask = seen & has_feature[None, :]
        key_rows = (page * key_strides[0] + row * key_strides[1])[:, None]
        value_rows = (page * value_strides[0] + row * value_strides[1])[:, None]
        keys = tl.load(key_cache + key_rows, mask=mask, other=0.0)
        values = tl.load(value_cache + value_rows, mask=mask, other=0.0)

        scores = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * scale
        if soft_cap is not None:
            scores = soft_cap * tanh(scores / soft_cap)
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        shift = safe_shift(new_peak)
        fade, weights = tl.exp(peak - shift)[None, :], tl.exp(scores - shift[None, :])
        totals = totals * fade + weights
        weighted = tl.dot(
            tl.trans(values), weights.to(values.dtype), weighted * fade, input_precision=PRECISION
        )
        peak = new_peak

    place = sequence * (KV_HEADS * GROUP) + head
    part, total = place * splits + split, tl.sum(totals, axis=0)
    has_value = has_head[None, :] & has_feature[:, None]
    if is_split:
        tl.store(statistics + 2 * part, peak, mask=has_head)
        tl.store(statistics + 2 * part + 1, total, mask=has_head)
        if first < end:
            tl.store(sums + part[None, :] * SIZE + feature[:, None], weighted, mask=has_value)
    else:
        result = weighted / tl.where(total == 0, 1.0, total)[None, :]
        tl.store(out + place[None, :] * SIZE + feature[:, None], result, mask=has_value)
        if splits > 1:
            tl.store(statistics + 2 * part + 1, FINISHED, mask=has_head)
