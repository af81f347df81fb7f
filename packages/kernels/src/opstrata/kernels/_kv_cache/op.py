"""Writing new keys and values into a paged cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, FP8, INDICES, expect, expect_scale
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import (
    FP8_GPU,
    dense,
    takes_dtype,
    triton_kernel,
    with_fp8_caches,
)


@op("opstrata::write_kv_cache", mutates_args=("key_cache", "value_cache"))
def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Copy new tokens into a paged cache, in place.

    Args:
        key: `[T, Hk, D]`.
        value: Likewise.
        key_cache: `[pages, page_size, Hk, D]`, with any strides.
        value_cache: Likewise.
        slots: `[T]`. Token t goes to row `slots[t] % page_size` of page `slots[t] // page_size`.
            A slot outside the cache, such as the padding -1, is skipped. One that is given twice
            holds an undefined mix of the two tokens.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check(key, value, key_cache, value_cache, slots)
    _write(key, value, key_cache, value_cache, slots)


@op("opstrata::write_fp8_kv_cache", mutates_args=("key_cache", "value_cache"))
def write_fp8_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
) -> None:
    """Scale new tokens into a paged fp8 cache, in place. No gradient passes through.

    A quotient beyond the caches' dtype becomes its largest value, and NaN stays NaN.

    Args:
        key: `[T, Hk, D]`.
        value: Likewise.
        key_cache: `[pages, page_size, Hk, D]`, in e4m3.
        value_cache: Likewise.
        slots: `[T]`, as for `write_kv_cache`.
        key_scale: One float32 element. The cache gets `key / key_scale`.
        value_scale: Likewise.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check_fp8(key, value, key_cache, value_cache, slots, key_scale, value_scale)
    dtype, largest = key_cache.dtype, torch.finfo(key_cache.dtype).max
    key, value = (
        (widen(new.detach()) / scale.detach()).clamp(-largest, largest).to(dtype)
        for new, scale in ((key, key_scale), (value, value_scale))
    )
    _write(key, value, key_cache, value_cache, slots)


def _write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    pages, page_size = key_cache.shape[:2]
    if key.shape[0] == 0 or pages * page_size == 0:
        return
    # Dropping the skipped tokens would need their count on the host. Instead each repeats the write
    # of a token that is kept; if none is kept, all write back what one slot already holds.
    slots = slots.long()
    clamped = slots.clamp(0, pages * page_size - 1)
    kept = clamped == slots
    source = torch.arange(key.shape[0], device=key.device).where(kept, kept.int().argmax())
    page, row = clamped[source] // page_size, clamped[source] % page_size
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[page, row] = new[source].where(kept.any(), cache[page[:1], row[:1]])


# An op with no result is not traced through its reference, so the checks are its fake.
@write_kv_cache.register_fake
def _check(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    _check_tensors("write_kv_cache", key, value, key_cache, value_cache, slots, (key.dtype,))


@write_fp8_kv_cache.register_fake
def _check_fp8(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
) -> None:
    name = "write_fp8_kv_cache"
    _check_tensors(name, key, value, key_cache, value_cache, slots, FP8)
    expect_scale(name, "key_scale", key_scale, key.device)
    expect_scale(name, "value_scale", value_scale, key.device)


def _check_tensors(
    name: str,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_dtypes: Sequence[torch.dtype],
) -> None:
    expect(name, "key", key, FLOATS, ("tokens", "kv_heads", "head_size"))
    (tokens, heads, size), same, device = key.shape, (key.dtype,), key.device
    expect(name, "value", value, same, key.shape, device)
    expect(name, "key_cache", key_cache, cache_dtypes, ("pages", "page_size", heads, size), device)
    expect(name, "value_cache", value_cache, (key_cache.dtype,), key_cache.shape, device)
    expect(name, "slots", slots, INDICES, (tokens,), device)


@triton_kernel(write_kv_cache, dense("key", "value", "key_cache", "value_cache"))
def _write_kv_cache_triton(
    gpu: Gpu, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    from opstrata.kernels._kv_cache.triton_kernel import launch

    _check(key, value, key_cache, value_cache, slots)
    launch(gpu, key, value, key_cache, value_cache, slots)


def _takes_caches(key: Tensor, value: Tensor, key_cache: Tensor, *others: Tensor) -> object:
    return takes_dtype(key_cache)


@triton_kernel(write_fp8_kv_cache, with_fp8_caches("key", "value"), FP8_GPU, when=_takes_caches)
def _write_fp8_kv_cache_triton(
    gpu: Gpu,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
) -> None:
    from opstrata.kernels._kv_cache.triton_kernel import launch

    _check_fp8(key, value, key_cache, value_cache, slots, key_scale, value_scale)
    launch(gpu, key, value, key_cache, value_cache, slots, key_scale, value_scale)
