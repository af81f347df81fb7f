# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The cache write. Each row of a tile is one head of one token, so any cache layout serves."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, divide, own_indices, row_shares, row_tile

_WIDEST = 2048
_SHARES = row_shares("kv_cache")


def launch(
    gpu: Gpu,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    """With scales, the caches are fp8."""
    if not (key.numel() and key_cache.numel()):
        return
    tokens, (pages, page_size, heads, size) = key.shape[0], key_cache.shape
    tile = row_tile(_SHARES, key, size, _WIDEST)
    gpu.launch(
        write_kv_kernel,
        (cdiv(tokens * heads, tile["ROWS"]),),
        key,
        value,
        key_cache,
        value_cache,
        slots,
        key_scale,
        value_scale,
        tokens,
        pages,
        slots.stride(0),
        key.stride(),
        value.stride(),
        key_cache.stride(),
        value_cache.stride(),
        torch.finfo(key_cache.dtype).max,
        page_size,
        heads,
        size,
        **tile,
    )


@triton.jit(
    do_not_specialize=["tokens", "pages", "slot_stride"],
    do_not_specialize_on_alignment=["slots", "key_scale", "value_scale"],
)
def write_kv_kernel(
    key,
    value,
    key_cache,
    value_cache,
    slots,
    key_scale,
    value_scale,
    tokens,
    pages,
    slot_stride,
    key_strides,
    value_strides,
    key_cache_strides,
    value_cache_strides,
    LARGEST: tl.constexpr,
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
        keys = tl.load(key + column * key_strides[2], mask=exists, other=0.0)
        values = tl.load(value + column * value_strides[2], mask=exists, other=0.0)
        if key_scale is not None:
            keys, values = _scaled(keys, key_scale, LARGEST), _scaled(values, value_scale, LARGEST)
        tl.store(key_cache + column * key_cache_strides[3], keys, mask=exists & kept)
        tl.store(value_cache + column * value_cache_strides[3], values, mask=exists & kept)


@triton.jit
def _scaled(values, scale, LARGEST: tl.constexpr):
    quotient = divide(values.to(tl.float32), tl.load(scale).to(tl.float32))
    return tl.clamp(quotient, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _head_offset(page, row, head, strides):
    return page * strides[0] + row * strides[1] + head * strides[2]
