"""Writing new keys and values into a paged cache."""

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, INDICES, expect
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::write_kv_cache", mutates_args=("key_cache", "value_cache"))
def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """Copy key and value `[T, Hk, D]` into caches `[pages, page_size, Hk, D]`, in place.

    Token t goes to row `slots[t] % page_size` of page `slots[t] // page_size`. A slot outside the
    cache, such as the padding -1, is skipped. A slot given twice holds an undefined mix of the two.
    """
    _check(key, value, key_cache, value_cache, slots)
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
    name = "write_kv_cache"
    expect(name, "key", key, FLOATS, ("tokens", "kv_heads", "head_size"))
    (tokens, heads, size), same, device = key.shape, (key.dtype,), key.device
    expect(name, "value", value, same, key.shape, device)
    expect(name, "key_cache", key_cache, same, ("pages", "page_size", heads, size), device)
    expect(name, "value_cache", value_cache, same, key_cache.shape, device)
    expect(name, "slots", slots, INDICES, (tokens,), device)


@triton_kernel(write_kv_cache, dense("key", "value", "key_cache", "value_cache"))
def _write_kv_cache_triton(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    from opstrata.kernels._kv_cache.triton_kernel import launch

    _check(key, value, key_cache, value_cache, slots)
    launch(key, value, key_cache, value_cache, slots)
