# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Rope in one launch. A program turns a tile of one token's query heads, or of its key heads."""

import functools
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, load_columns, power_of_two

_MOST_PAIRS = 4096  # in a tile
_PAIRS_PER_WARP = 512


def launch(
    gpu: Gpu, positions: Tensor, query: Tensor, key: Tensor, cache: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    query_out = gpu.empty(query.shape, query.dtype)
    key_out = gpu.empty(key.shape, key.dtype)
    (tokens, query_heads, size), kv_heads = query.shape, key.shape[1]
    max_position, rotary = cache.shape
    if tokens and (query_heads or kv_heads):
        tile = _tile(query_heads, kv_heads, rotary // 2)
        tiles = cdiv(query_heads, tile["QUERY_TILE"]) + cdiv(kv_heads, tile["KEY_TILE"])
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
def _tile(query_heads: int, kv_heads: int, pairs: int) -> Mapping[str, int]:
    block = min(power_of_two(pairs), _MOST_PAIRS)
    query_tile = min(power_of_two(query_heads), _MOST_PAIRS // block)
    key_tile = min(power_of_two(kv_heads), _MOST_PAIRS // block)
    warps = max(max(query_tile, key_tile) * block // _PAIRS_PER_WARP, 1)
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
    token, tile = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(positions + token * position_stride)
    angles = (cache, cache_strides, position, max_position)
    QUERY_TILES: tl.constexpr = (QUERY_HEADS + QUERY_TILE - 1) // QUERY_TILE
    if tile < QUERY_TILES:
        queries = _heads(query, query_strides, query_out, tile, QUERY_TILE, QUERY_HEADS, SIZE)
        _turn(queries, angles, SIZE, PAIRS, INTERLEAVED, BLOCK)
    else:
        keys = _heads(key, key_strides, key_out, tile - QUERY_TILES, KEY_TILE, KV_HEADS, SIZE)
        _turn(keys, angles, SIZE, PAIRS, INTERLEAVED, BLOCK)


@triton.jit
def _heads(x, strides, out, tile, TILE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Where a tile's heads start, their stride, where their results start, and which exist."""
    token, head = tl.program_id(0).to(tl.int64), (tile * TILE + tl.arange(0, TILE))[:, None]
    sources = x + token * strides[0] + head * strides[1]
    return sources, strides[2], out + (token * HEADS + head) * SIZE, head < HEADS


@triton.jit
def _turn(
    heads,
    angles,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Turn each head's pairs, and copy the rest of it."""
    sources, stride, targets, exists = heads
    for start in range(0, PAIRS, BLOCK):
        pair = start + tl.arange(0, BLOCK)[None, :]
        if INTERLEAVED:
            # Whole vectors, split in registers: a load with a stride of two would be scalar.
            column = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            mask = exists & (column < 2 * PAIRS)
            both = load_columns(sources, column, stride, mask)
            cos, sin = _cos_and_sin(angles, pair, PAIRS)
            first, second = tl.split(tl.reshape(both, (both.shape[0], BLOCK, 2)))
            both = tl.interleave(first * cos - second * sin, second * cos + first * sin)
            tl.store(targets + column, both, mask=mask)
        else:
            mask = exists & (pair < PAIRS)
            first = load_columns(sources, pair, stride, mask)
            second = load_columns(sources, pair + PAIRS, stride, mask)
            cos, sin = _cos_and_sin(angles, pair, PAIRS)
            tl.store(targets + pair, first * cos - second * sin, mask=mask)
            tl.store(targets + pair + PAIRS, second * cos + first * sin, mask=mask)

    for start in range(2 * PAIRS, SIZE, 2 * BLOCK):
        rest = start + tl.arange(0, 2 * BLOCK)[None, :]
        has_rest = exists & (rest < SIZE)
        tl.store(targets + rest, load_columns(sources, rest, stride, has_rest), mask=has_rest)


@triton.jit
def _cos_and_sin(angles, pair, PAIRS: tl.constexpr):
    """They wait for the position, so load the heads first. Outside the cache, the angle is 0."""
    cache, strides, position, max_position = angles
    position = tl.full((1, 1), position, tl.int64)
    row = cache + position * strides[0]
    mask = (position >= 0) & (position < max_position) & (pair < PAIRS)
    cos = load_columns(row, pair, strides[1], mask, 1.0)
    return cos, load_columns(row, pair + PAIRS, strides[1], mask)
