# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Rope in one launch. A tile holds a token's query and key heads, which share its angles."""

import functools
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, load_columns, own_indices, power_of_two

_MOST_PAIRS = 4096  # in a tile
_PAIRS_PER_WARP = 512


def launch(
    gpu: Gpu, positions: Tensor, query: Tensor, key: Tensor, cache: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    query_out = gpu.empty(query.shape, query.dtype)
    key_out = gpu.empty(key.shape, key.dtype)
    (tokens, query_heads, size), kv_heads = query.shape, key.shape[1]
    max_position, rotary = cache.shape
    if tokens and (heads := query_heads + kv_heads):
        tile = _tile(heads, rotary // 2)
        gpu.launch(
            rope_kernel,
            (tokens, cdiv(heads, tile["HEADS"])),
            positions,
            query,
            key,
            cache,
            query_out,
            key_out,
            max_position,
            positions.stride(0),
            query.stride(),
            key.stride(),
            cache.stride(),
            query_heads,
            kv_heads,
            size,
            rotary // 2,
            interleaved,
            **tile,
        )
    return query_out, key_out


@functools.lru_cache(maxsize=256)
def _tile(heads: int, pairs: int) -> Mapping[str, int]:
    block = min(power_of_two(pairs), _MOST_PAIRS)
    heads = min(power_of_two(heads), _MOST_PAIRS // block)
    return {"HEADS": heads, "BLOCK": block, "num_warps": max(heads * block // _PAIRS_PER_WARP, 1)}


@triton.jit(
    do_not_specialize=["max_position", "position_stride"],
    do_not_specialize_on_alignment=["positions"],
)
def rope_kernel(
    positions,
    query,
    key,
    cache,
    query_out,
    key_out,
    max_position,
    position_stride,
    query_strides,
    key_strides,
    cache_strides,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    position = tl.full((1, 1), tl.load(positions + token * position_stride), tl.int64)
    known = (position >= 0) & (position < max_position)
    cache += position * cache_strides[0]

    # The key's heads are numbered after the query's.
    head = own_indices(HEADS, 1)[:, None]
    kv_head = head - QUERY_HEADS
    is_query, is_key = head < QUERY_HEADS, (kv_head >= 0) & (kv_head < KV_HEADS)
    query += token * query_strides[0] + head * query_strides[1]
    key += token * key_strides[0] + kv_head * key_strides[1]
    sources = (query, query_strides[2], is_query, key, key_strides[2], is_key)
    query_out += (token * QUERY_HEADS + head) * SIZE
    key_out += (token * KV_HEADS + kv_head) * SIZE
    targets = (query_out, is_query, key_out, is_key)

    for start in range(0, PAIRS, BLOCK):
        pair = start + tl.arange(0, BLOCK)[None, :]
        inside = pair < PAIRS
        cos = load_columns(cache, pair, cache_strides[1], known & inside, 1.0)
        sin = load_columns(cache, pair + PAIRS, cache_strides[1], known & inside)
        if INTERLEAVED:
            # Whole vectors, split in registers: a load with a stride of two would be scalar.
            column = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            both = _load(sources, column, column < 2 * PAIRS)
            first, second = tl.split(tl.reshape(both, (HEADS, BLOCK, 2)))
            both = tl.interleave(first * cos - second * sin, second * cos + first * sin)
            _store(targets, column, column < 2 * PAIRS, both)
        else:
            first, second = _load(sources, pair, inside), _load(sources, pair + PAIRS, inside)
            _store(targets, pair, inside, first * cos - second * sin)
            _store(targets, pair + PAIRS, inside, second * cos + first * sin)

    for start in range(2 * PAIRS, SIZE, 2 * BLOCK):
        rest = start + tl.arange(0, 2 * BLOCK)[None, :]
        _store(targets, rest, rest < SIZE, _load(sources, rest, rest < SIZE))


@triton.jit
def _load(sources, column, inside):
    query, query_stride, is_query, key, key_stride, is_key = sources
    queries = load_columns(query, column, query_stride, is_query & inside)
    return tl.where(is_query, queries, load_columns(key, column, key_stride, is_key & inside))


@triton.jit
def _store(targets, column, inside, values):
    query, is_query, key, is_key = targets
    tl.store(query + column, values, mask=is_query & inside)
    tl.store(key + column, values, mask=is_key & inside)
