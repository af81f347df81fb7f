# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The cache write. Each row of a tile is one head of one token, so any cache layout serves."""

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._tiles import cdiv, on_device_of, own_indices, row_tile

_WIDEST = 2048


def launch(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if not (key.numel() and key_cache.numel()):
        return
    tokens, (pages, page_size, heads, size) = key.shape[0], key_cache.shape
    tile = row_tile(size, _WIDEST)
    with on_device_of(key):
        write_kv_kernel[(cdiv(tokens * heads, tile["ROWS"]),)](
            key,
            value,
            key_cache,
            value_cache,
            slots,
            tokens,
            pages,
            slots.stride(0),
            key.stride(),
            value.stride(),
            key_cache.stride(),
            value_cache.stride(),
            page_size,
            heads,
            size,
            **tile,
        )


@triton.jit(
    do_not_specialize=["tokens", "pages", "slot_stride"], do_not_specialize_on_alignment=["slots"]
)
def write_kv_kernel(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    tokens,
    pages,
    slot_stride,
    key_strides,
    value_strides,
    key_cache_strides,
    value_cache_strides,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = own_indices(ROWS)
    token = index // HEADS
    slot = tl.load(slots + token * slot_stride, mask=token < tokens, other=-1).to(tl.int64)
    token, head, slot = token[:, None], (index % HEADS)[:, None], slot[:, None]
    page, row = slot // PAGE_SIZE, slot % PAGE_SIZE
    kept = (slot >= 0) & (page < pages)
    key += token * key_strides[0] + head * key_strides[1]
    value += token * value_strides[0] + head * value_strides[1]
    key_cache += _head_offset(page, row, head, key_cache_strides)
    value_cache += _head_offset(page, row, head, value_cache_strides)
    for start in range(0, SIZE, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        # The loads ignore `kept`, so that they do not wait for the slots.
        exists = (token < tokens) & (column < SIZE)
        keys = tl.load(key + column * key_strides[2], mask=exists)
        values = tl.load(value + column * value_strides[2], mask=exists)
        tl.store(key_cache + column * key_cache_strides[3], keys, mask=exists & kept)
        tl.store(value_cache + column * value_cache_strides[3], values, mask=exists & kept)


@triton.jit
def _head_offset(page, row, head, strides):
    return page * strides[0] + row * strides[1] + head * strides[2]
