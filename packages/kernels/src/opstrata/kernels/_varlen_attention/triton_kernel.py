# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Attention for packed sequences. A tile's rows are some new tokens times a KV head's query heads.

The grid allows for the most tiles that any lengths could need, and each program finds its own
sequence. With too few tiles to fill the GPU, the keys are split too, and a second launch joins
them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._attention.splits import (
    FINISHED,
    MOST_SPLITS,
    SPLITS_PER_STEP,
    flushing_exp,
    join_kernel,
    precision_of,
    tanh,
)
from opstrata.kernels._launch_settings import Table
from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, multiprocessors, power_of_two, safe_shift
from opstrata.platforms import Platform, get_platform


class _Tile(NamedTuple):
    """Its rows, the keys in a step, and the pipeline's stages. The load of page numbers takes two
    of those, so with fewer than five nothing is fetched ahead."""

    rows: int
    keys: int
    warps: int
    stages: int


# By the query's element size and head size. A step of an fp8 cache is 16 bytes for each thread.
_TILES = {
    (2, 64): Table(
        "varlen_attention.64",
        _Tile(64, 64, 4, 5),
        [_Tile(128, 64, 8, 5)],
        b200=_Tile(64, 32, 4, 5),
        amd=_Tile(64, 64, 4, 1),
    ),
    (2, 128): Table(
        "varlen_attention.128",
        _Tile(64, 32, 4, 5),
        [_Tile(64, 64, 4, 5), _Tile(128, 64, 8, 5)],
        a100=_Tile(128, 32, 8, 5),
        amd=_Tile(64, 32, 4, 1),
    ),
    (2, 256): Table("varlen_attention.256", _Tile(32, 32, 8, 1)),
    (4, 64): Table("varlen_attention.float32.64", _Tile(32, 64, 8, 1), amd=_Tile(32, 64, 4, 1)),
    (4, 128): Table("varlen_attention.float32.128", _Tile(32, 32, 8, 1), amd=_Tile(32, 32, 4, 1)),
    (4, 256): Table("varlen_attention.float32.256", _Tile(16, 16, 8, 1)),
}
# A split has at least so many bytes of each feature of its keys, for each of the sequence's new
# tokens and query heads. Their partial results then add at most half to what it moves.
_BYTES_PER_ROW = 8
_STARTS = tl.constexpr(256)  # read in one step of the search for a sequence


def launch(
    gpu: Gpu,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    key_scale: Tensor | None,
    value_scale: Tensor | None,
) -> Tensor:
    out = gpu.empty(query.shape, query.dtype)
    if not out.numel():
        return out
    (tokens, heads, size), (pages, page_size, kv_heads, _) = query.shape, key_cache.shape
    batch, capacity = seq_lens.shape[0], page_table.shape[1] * page_size
    window = capacity if window is None else min(window, capacity)
    platform = get_platform(query.device)
    tile = _tile(heads // kv_heads, size, query.element_size(), platform)

    # Each sequence may end in a partial tile, and so may the padding before and after them all.
    tiles = tokens // tile["TOKENS"] + batch + 2
    head_tiles = kv_heads * cdiv(heads // kv_heads, tile["HEADS"])
    busy = max(cdiv(tokens, tile["TOKENS"]), min(batch, tokens)) * head_tiles
    to_fill = power_of_two(cdiv(multiprocessors(platform), busy))
    keys_per_token = heads // kv_heads * _BYTES_PER_ROW // key_cache.element_size()
    least_span = max(cdiv(tokens, max(batch, 1)) * keys_per_token, tile["KEYS"])
    splits = max(min(to_fill, window // least_span, MOST_SPLITS), 1)
    joined = tokens if splits > 1 else 0
    sums = gpu.empty((joined, heads, splits, size), torch.float32)
    statistics = gpu.empty((joined, heads, splits, 2), torch.float32)
    gpu.launch(
        varlen_kernel,
        (tiles * head_tiles, splits),
        query,
        key_cache,
        value_cache,
        page_table,
        query_starts,
        seq_lens,
        sinks,
        key_scale,
        value_scale,
        out,
        sums,
        statistics,
        query.stride(),
        key_cache.stride(),
        value_cache.stride(),
        *page_table.stride(),
        query_starts.stride(0),
        seq_lens.stride(0),
        0 if sinks is None else sinks.stride(0),
        tokens,
        batch,
        pages,
        capacity,
        window,
        float(scale),
        None if soft_cap is None else float(soft_cap),
        page_size,
        kv_heads,
        keys_per_token,
        **tile,
    )
    joining = sums, statistics, out, splits, size, tile["BLOCK"], MOST_SPLITS, SPLITS_PER_STEP
    if splits > 1:
        gpu.launch(join_kernel, (tokens * heads,), *joining)
    else:
        gpu.compile(join_kernel, *joining)
    return out


def _tile(group: int, size: int, itemsize: int, platform: Platform) -> Mapping[str, Any]:
    block = max(power_of_two(size), 16)
    rows, keys, warps, stages = _TILES[itemsize, max(block, 64)].row(platform)
    heads = min(group, rows)
    return {
        "GROUP": group,
        "SIZE": size,
        "ROWS": rows,
        "HEADS": heads,
        "TOKENS": rows // heads,
        "KEYS": keys,
        "BLOCK": block,
        "PRECISION": precision_of(itemsize, block, platform),
        "MASK_AS_BITS": platform.is_hip() and keys <= 64,
        "num_warps": warps,
        "num_stages": stages,
    }


_SMALL_TENSORS = ["page_table", "query_starts", "seq_lens", "sinks", "key_scale", "value_scale"]
_THEIR_STRIDES = ["table_row", "table_column", "starts_stride", "lens_stride", "sinks_stride"]


@triton.jit(
    do_not_specialize=[*_THEIR_STRIDES, "tokens", "batch", "pages", "capacity", "window"],
    do_not_specialize_on_alignment=_SMALL_TENSORS,
)
def varlen_kernel(
    query,
    key_cache,
    value_cache,
    page_table,
    query_starts,
    seq_lens,
    sinks,
    key_scale,
    value_scale,
    out,
    sums,
    statistics,
    query_strides,
    key_strides,
    value_strides,
    table_row,
    table_column,
    starts_stride,
    lens_stride,
    sinks_stride,
    tokens,
    batch,
    pages,
    capacity,
    window,
    scale,
    soft_cap,
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEYS_PER_TOKEN: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    MASK_AS_BITS: tl.constexpr,
):
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    # Backwards, since a prompt's last tiles see the most keys and so should start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    split, splits = tl.program_id(1), tl.num_programs(1)
    kv_head = (program // PARTS % KV_HEADS).to(tl.int64)
    sequence, begin, first_token, end_token = _find_tile(
        query_starts, starts_stride, tokens, batch, program // (PARTS * KV_HEADS), TOKENS
    )
    if first_token >= end_token:
        return
    row = tl.arange(0, ROWS)
    token, member = first_token + row // HEADS, program % PARTS * HEADS + row % HEADS
    has_row = (row < TOKENS * HEADS) & (token < end_token) & (member < GROUP)
    head = kv_head * GROUP + member
    feature = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    has_feature = feature < SIZE

    # Padding is a sequence of no length. The keys from `first` up to `end` are this split's.
    is_padding = (sequence < 0) | (sequence >= batch)
    length = tl.load(seq_lens + sequence * lens_stride, mask=not is_padding, other=0)
    length = tl.minimum(tl.maximum(length, 0), capacity).to(tl.int32)
    position = (length - (end_token - token)).to(tl.int32)
    first_position = length - (end_token - first_token)
    first = tl.maximum(first_position - window + 1, 0).to(tl.int32)
    end = tl.minimum(first_position + TOKENS, length)
    least_span = tl.minimum((end_token - begin).to(tl.int64) * KEYS_PER_TOKEN, length).to(tl.int32)
    span = tl.cdiv(tl.maximum(tl.cdiv(end - first, splits), least_span), KEYS) * KEYS
    is_split = end - first > span
    if (split > 0) & ~is_split:
        return
    first += split * span
    end = tl.minimum(first + span, end)

    query += (token.to(tl.int64) * query_strides[0] + head * query_strides[1])[:, None]
    queries = tl.load(query + feature * query_strides[2], has_row[:, None] & has_feature, other=0.0)
    key_cache += kv_head * key_strides[2] + feature * key_strides[3]
    value_cache += kv_head * value_strides[2] + feature * value_strides[3]
    page_table += sequence * table_row
    if key_scale is not None:
        scale *= tl.load(key_scale).to(tl.float32)

    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # As if the first split had already seen a key with no value.
        has_sink = has_row & (split == 0)
        peak = tl.load(sinks + head * sinks_stride, has_sink, other=-float("inf")).to(tl.float32)
        total = tl.exp(peak - safe_shift(peak))
    weighted = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(first, end, KEYS):
        key = start + tl.arange(0, KEYS)
        entry, slot = (key // PAGE_SIZE).to(tl.int64), (key % PAGE_SIZE).to(tl.int64)
        page = tl.load(page_table + entry * table_column, mask=key < end, other=-1).to(tl.int64)
        in_cache = (page >= 0) & (page < pages)
        mask = in_cache[:, None] & has_feature
        key_rows = (page * key_strides[0] + slot * key_strides[1])[:, None]
        value_rows = (page * value_strides[0] + slot * value_strides[1])[:, None]
        keys = tl.load(key_cache + key_rows, mask=mask, other=0.0).to(queries.dtype)
        values = tl.load(value_cache + value_rows, mask=mask, other=0.0).to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * scale
        if soft_cap is not None:
            scores = soft_cap * tanh(scores / soft_cap)
        if MASK_AS_BITS:  # Or each lane would load the page numbers of all its scores again.
            bit = tl.arange(0, KEYS).to(tl.int64)
            bits = tl.sum(in_cache.to(tl.int64) << bit)
            in_cache = ((bits >> bit) & 1) != 0
        # As an unsigned number, the age of a later key or of a missing one is outside any window.
        age = position[:, None] - tl.where(in_cache, key, capacity)[None, :]
        is_seen = age.to(tl.uint32, bitcast=True) < window.to(tl.uint32)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shift = safe_shift(new_peak)
        fade, weights = flushing_exp(peak - shift), flushing_exp(scores - shift[:, None])
        total = total * fade + tl.sum(weights, axis=1)
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * fade[:, None], input_precision=PRECISION
        )
        peak = new_peak

    if value_scale is not None:
        weighted *= tl.load(value_scale).to(tl.float32)
    place = token.to(tl.int64) * (KV_HEADS * GROUP) + head
    part = place * splits + split
    if is_split:
        tl.store(statistics + 2 * part, peak, mask=has_row)
        tl.store(statistics + 2 * part + 1, total, mask=has_row)
        if first < end:
            tl.store(
                sums + part[:, None] * SIZE + feature, weighted, has_row[:, None] & has_feature
            )
    else:
        result = weighted * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
        tl.store(out + place[:, None] * SIZE + feature, result, has_row[:, None] & has_feature)
        if splits > 1:
            tl.store(statistics + 2 * part + 1, FINISHED, mask=has_row)


@triton.jit
def _find_tile(query_starts, stride, tokens, batch, tile, TOKENS: tl.constexpr):
    """This tile's sequence, where that begins, the tile's first token, and where it ends.

    Sequence -1 is the padding before the first start, and `batch` that after the last. Sequence b
    has the tiles from number `start // TOKENS + b + 1` on, which leaves room for a partial one.
    """
    sequence, begin, highest = tl.full((), -1, tl.int32), tl.zeros((), tl.int32), 0
    for first in range(0, batch + 1, _STARTS):
        index = first + tl.arange(0, _STARTS)
        starts = _load_starts(query_starts, stride, index, tokens, batch)
        starts = tl.maximum(tl.associative_scan(starts, 0, _greater), highest)
        has_begun = (index <= batch) & (starts // TOKENS + index + 1 <= tile)
        sequence += tl.sum(has_begun.to(tl.int32))
        begin = tl.maximum(begin, tl.max(tl.where(has_begun, starts, 0)))
        highest = tl.max(starts)
    end = _load_starts(query_starts, stride, sequence + 1, tokens, batch)
    first_token = begin + (tile - (begin // TOKENS + sequence + 1)) * TOKENS
    return sequence.to(tl.int64), begin, first_token, end


@triton.jit
def _load_starts(query_starts, stride, index, tokens, batch):
    """Clamped to the tokens that there are. Past the last start comes their end."""
    starts = tl.load(query_starts + index.to(tl.int64) * stride, mask=index <= batch, other=tokens)
    return tl.minimum(tl.maximum(starts, 0), tokens).to(tl.int32)


@triton.jit
def _greater(first, second):
    return tl.maximum(first, second)
