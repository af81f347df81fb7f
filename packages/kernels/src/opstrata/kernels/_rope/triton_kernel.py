# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Rope in one launch. A program's tiles of query and key heads share their token's angles."""

import functools
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, load_columns, own_indices, power_of_two
from opstrata.platforms import get_platform

_MOST_PAIRS = 4096  # in a tile
_PAIRS_PER_THREAD = 8  # For loads of 128 bits in half precision.


def launch(
    gpu: Gpu, positions: Tensor, query: Tensor, key: Tensor, cache: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    query_out = gpu.empty(query.shape, query.dtype)
    key_out = gpu.empty(key.shape, key.dtype)
    (tokens, query_heads, size), kv_heads = query.shape, key.shape[1]
    max_position, rotary = cache.shape
    if tokens and (query_heads or kv_heads):
        warp_size = 64 if get_platform(query.device).is_hip() else 32
        tile = _tile(query_heads, kv_heads, rotary // 2, warp_size)
        tiles = max(cdiv(query_heads, tile["QUERY_TILE"]), cdiv(kv_heads, tile["KEY_TILE"]))
        gpu.launch(
            rope_kernel,
            (tokens, tiles),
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
def _tile(query_heads: int, kv_heads: int, pairs: int, warp_size: int) -> Mapping[str, int]:
    block = min(power_of_two(pairs), _MOST_PAIRS)
    query_tile = min(power_of_two(query_heads), _MOST_PAIRS // block)
    key_tile = min(power_of_two(kv_heads), _MOST_PAIRS // block)
    warps = max(max(query_tile, key_tile) * block // (_PAIRS_PER_THREAD * warp_size), 1)
    return {"QUERY_TILE": query_tile, "KEY_TILE": key_tile, "BLOCK": block, "num_warps": warps}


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
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    position = tl.full((1, 1), tl.load(positions + token * position_stride), tl.int64)
    known = (position >= 0) & (position < max_position)
    cache += position * cache_strides[0]
    queries = _heads(query, query_strides, query_out, token, QUERY_TILE, QUERY_HEADS, SIZE)
    keys = _heads(key, key_strides, key_out, token, KEY_TILE, KV_HEADS, SIZE)

    for start in range(0, PAIRS, BLOCK):
        # The angles wait for the position, so the heads are loaded first.
        query_pairs = _load_pairs(queries, start, PAIRS, INTERLEAVED, BLOCK)
        key_pairs = _load_pairs(keys, start, PAIRS, INTERLEAVED, BLOCK)
        pair = start + tl.arange(0, BLOCK)[None, :]
        cos = load_columns(cache, pair, cache_strides[1], known & (pair < PAIRS), 1.0)
        sin = load_columns(cache, pair + PAIRS, cache_strides[1], known & (pair < PAIRS))
        _store_pairs(queries, _turn(query_pairs, cos, sin), start, PAIRS, INTERLEAVED, BLOCK)
        _store_pairs(keys, _turn(key_pairs, cos, sin), start, PAIRS, INTERLEAVED, BLOCK)

    for start in range(2 * PAIRS, SIZE, 2 * BLOCK):
        rest = start + tl.arange(0, 2 * BLOCK)[None, :]
        _store(queries, rest, rest < SIZE, _load(queries, rest, rest < SIZE))
        _store(keys, rest, rest < SIZE, _load(keys, rest, rest < SIZE))


@triton.jit
def _heads(x, strides, out, token, TILE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Where a tile's heads start, their stride, where their results start, and which exist."""
    head = own_indices(TILE, 1)[:, None]
    sources = x + token * strides[0] + head * strides[1]
    return sources, strides[2], out + (token * HEADS + head) * SIZE, head < HEADS


@triton.jit
def _turn(pairs, cos, sin):
    first, second = pairs
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _load_pairs(heads, start, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr):
    if INTERLEAVED:
        # Whole vectors, split in registers: a load with a stride of two would be scalar.
        column = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        both = _load(heads, column, column < 2 * PAIRS)
        first, second = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
    else:
        pair = start + tl.arange(0, BLOCK)[None, :]
        first, second = _load(heads, pair, pair < PAIRS), _load(heads, pair + PAIRS, pair < PAIRS)
    return first, second


@triton.jit
def _store_pairs(
    heads, pairs, start, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
):
    first, second = pairs
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
        _store(heads, column, column < 2 * PAIRS, tl.interleave(first, second))
    else:
        pair = start + tl.arange(0, BLOCK)[None, :]
        _store(heads, pair, pair < PAIRS, first)
        _store(heads, pair + PAIRS, pair < PAIRS, second)


@triton.jit
def _load(heads, column, inside):
    sources, stride, _, exists = heads
    return load_columns(sources, column, stride, exists & inside)


@triton.jit
def _store(heads, column, inside, values):
    _, _, targets, exists = heads
    tl.store(targets + column, values, mask=exists & inside)
