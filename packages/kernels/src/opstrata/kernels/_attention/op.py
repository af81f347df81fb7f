"""Decode attention over a paged cache."""

import math

import torch
from torch import Tensor

from opstrata.core import Declined, op
from opstrata.kernels._checks import FLOATS, INDICES, expect, refuse_option, refuse_shape
from opstrata.kernels._precision import matmul, widen
from opstrata.kernels._registration import dense, triton_kernel

LARGEST_HEAD = 256  # for the Triton kernel


@op("opstrata::paged_attention")
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Attention of one query token `[B, Hq, D]` for each sequence over its cached tokens.

    Caches are `[pages, page_size, Hk, D]`, and each run of Hq / Hk query heads shares a KV head.
    Row b of `page_table` lists the pages of the `seq_lens[b]` tokens of sequence b, of which only
    the last `window` are seen. A score is `s = scale * q . k`, or `soft_cap * tanh(s / soft_cap)`.

    A length is clamped to what the table can hold, and tokens on a page that is not in the cache
    are not seen. A sequence that sees nothing gets zeros. Slots that are not seen may hold NaN.
    """
    _check(query, key_cache, value_cache, page_table, seq_lens, scale, window, soft_cap)
    pages, page_size, kv_heads, _ = key_cache.shape
    capacity = page_table.shape[1] * page_size
    table = page_table.clamp(0, pages - 1)
    age = seq_lens.clamp(0, capacity)[:, None] - torch.arange(capacity, device=query.device)
    seen = (age > 0) & (table == page_table).repeat_interleave(page_size, dim=1)
    if window is not None:
        seen = seen & (age <= window)

    def gathered(cache: Tensor) -> Tensor:  # [B, Hk, capacity, D]
        return widen(cache[table].flatten(1, 2).where(seen[:, :, None, None], 0)).transpose(1, 2)

    groups = widen(query).unflatten(1, (kv_heads, query.shape[1] // kv_heads))
    scores = matmul(groups, gathered(key_cache).mT) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    visible = seen[:, None, None, :]
    weights = scores.where(visible, -math.inf).softmax(-1).where(visible, 0)
    return matmul(weights, gathered(value_cache)).flatten(1, 2).to(query.dtype)


def _check(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> None:
    name = "paged_attention"
    expect(name, "query", query, FLOATS, ("batch", "query_heads", "head_size"))
    (batch, heads, size), same, device = query.shape, (query.dtype,), query.device
    expect(name, "key_cache", key_cache, same, ("pages", "page_size", "kv_heads", size), device)
    pages, page_size, kv_heads, _ = cache_shape = key_cache.shape
    if pages == 0 or page_size == 0 or kv_heads == 0 or heads % kv_heads:
        expected = f"[pages, page_size, kv_heads, {size}], not empty, with kv_heads dividing the "
        refuse_shape(name, "key_cache", key_cache, f"{expected}{heads} heads of query")
    expect(name, "value_cache", value_cache, same, cache_shape, device)
    expect(name, "page_table", page_table, INDICES, (batch, "max_pages"), device)
    expect(name, "seq_lens", seq_lens, INDICES, (batch,), device)
    if not -math.inf < scale < math.inf:
        refuse_option(name, "scale", scale, "finite")
    if window is not None and window < 1:
        refuse_option(name, "window", window, "positive, or None to see every token")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        refuse_option(name, "soft_cap", soft_cap, "finite and positive, or None for no cap")


def _head_fits(query: Tensor, *others: object, **named: object) -> bool | Declined:
    too_large = query.dim() == 3 and query.shape[2] > LARGEST_HEAD
    return not too_large or Declined(f"takes a head size of at most {LARGEST_HEAD}")


@triton_kernel(paged_attention, dense("query", "key_cache", "value_cache"), when=_head_fits)
def _paged_attention_triton(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    from opstrata.kernels._attention.triton_kernel import launch

    _check(query, key_cache, value_cache, page_table, seq_lens, scale, window, soft_cap)
    return launch(query, key_cache, value_cache, page_table, seq_lens, scale, window, soft_cap)
