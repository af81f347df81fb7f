"""Decode attention over a paged cache."""

import math

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._attention.checks import check_caches, check_options, head_fits
from opstrata.kernels._checks import FLOATS, INDICES, expect
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import matmul, widen
from opstrata.kernels._registration import dense, triton_kernel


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
    """Attention of one new token for each sequence over its cached tokens, as `[B, Hq, D]`.

    A sequence that sees nothing gets zeros. Slots that are not seen may hold NaN.

    Args:
        query: `[B, Hq, D]`. Each run of Hq / Hk heads shares a KV head.
        key_cache: `[pages, page_size, Hk, D]`.
        value_cache: Likewise.
        page_table: `[B, max_pages]`. Tokens on a page that is not in the cache are not seen.
        seq_lens: `[B]`. A length is clamped to what the table can hold.
        scale: A score is `scale * q . k`.
        window: Only so many of the last tokens are seen.
        soft_cap: Turns a score `s` into `soft_cap * tanh(s / soft_cap)`.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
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
    check_caches(name, query, key_cache, value_cache, (query.dtype,))
    expect(name, "page_table", page_table, INDICES, (query.shape[0], "max_pages"), query.device)
    expect(name, "seq_lens", seq_lens, INDICES, (query.shape[0],), query.device)
    check_options(name, scale, window, soft_cap)


@triton_kernel(paged_attention, dense("query", "key_cache", "value_cache"), when=head_fits)
def _paged_attention_triton(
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
    from opstrata.kernels._attention.triton_kernel import launch

    _check(query, key_cache, value_cache, page_table, seq_lens, scale, window, soft_cap)
    return launch(gpu, query, key_cache, value_cache, page_table, seq_lens, scale, window, soft_cap)
