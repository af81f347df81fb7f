# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Decode attention in two launches: each split of a sequence, then the splits joined.

The products are transposed, with tokens along the rows and a KV head's query heads along the
columns. Hopper's `wgmma` needs 64 rows, which a few query heads could not fill.
"""

import functools
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._attention.splits import MOST_SPLITS, SPLITS_PER_STEP, join_kernel, tanh
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    multiprocessors,
    power_of_two,
    safe_shift,
)
from opstrata.platforms import get_platform

# By element size and head size: tokens in a step, warps, pipeline stages and, on NVIDIA, how to
# multiply float32. Three tf32 passes reach its accuracy, while there are registers for them. The
# load of page numbers takes two of the stages, so with fewer than five nothing is fetched ahead.
_STEPS = {
    (2, 64): (64, 4, 5, "ieee"),
    (2, 128): (64, 4, 5, "ieee"),
    (2, 256): (32, 4, 5, "ieee"),
    (4, 64): (32, 8, 1, "tf32x3"),
    (4, 128): (32, 8, 1, "tf32x3"),
    (4, 256): (16, 8, 1, "ieee"),
}
_HEADS = 16  # query heads in a program; the least that every target's `tl.dot` takes
_SHORTEST_SPAN = 32  # tokens in a split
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
    tile = _tile(group, size, query.element_size(), platform.kind)

    # The lengths are on the device, so the grid allows for the longest that the table can hold.
    programs = batch * kv_heads * cdiv(group, _HEADS)
    wanted = cdiv(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(platform), programs)
    # Long splits leave little to join, but an idle multiprocessor costs more than that.
    span, to_fill = _least_span(group), power_of_two(cdiv(multiprocessors(platform), programs))
    if window // span < to_fill:
        span, wanted = _SHORTEST_SPAN, to_fill
    splits = max(min(wanted, window // span, MOST_SPLITS), 1)
    sums = gpu.empty((batch, heads, splits, size), torch.float32)
    statistics = gpu.empty((batch, heads, splits, 2), torch.float32)
    gpu.launch(
        attend_kernel,
        (programs, splits),
        query,
        key_cache,
        value_cache,
        page_table,
        seq_lens,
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
    gpu.launch(
        join_kernel,
        (batch * heads,),
        sums,
        statistics,
        out,
        splits,
        size,
        tile["BLOCK"],
        MOST_SPLITS,
        SPLITS_PER_STEP,
    )
    return out


def _least_span(group: int) -> int:
    """The tokens in a split whose partial result is at most 1/32 of the cache that it reads."""
    return 64 * min(max(power_of_two(group), 4), _HEADS)


@functools.lru_cache(maxsize=256)
def _tile(group: int, size: int, itemsize: int, kind: str) -> Mapping[str, object]:
    block = max(power_of_two(size), 16)
    tokens, warps, stages, precision = _STEPS[itemsize, max(block, 64)]
    if kind != "cuda":  # AMD's matrix cores take float32, and its shared memory is small.
        stages, precision = 1, "ieee"
    return {
        "GROUP": group,
        "SIZE": size,
        "HEADS": _HEADS,
        "GRAIN": _SHORTEST_SPAN,
        "TOKENS": tokens,
        "BLOCK": block,
        "PRECISION": precision,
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

    part = (sequence * (KV_HEADS * GROUP) + head) * splits + split
    total = tl.sum(totals, axis=0)
    tl.store(statistics + 2 * part, peak, mask=has_head)
    tl.store(statistics + 2 * part + 1, total, mask=has_head)
    has_sum = (has_head & (total != 0))[None, :] & has_feature[:, None]
    tl.store(sums + part[None, :] * SIZE + feature[:, None], weighted, mask=has_sum)
