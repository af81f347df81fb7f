"""Causal attention over a paged cache, for a batch that mixes prefill and decode."""

import math
from typing import Any

import torch
from torch import Tensor

from opstrata.core import Declined, op
from opstrata.kernels._attention.checks import (
    HEAD_TOO_LARGE,
    LARGEST_HEAD,
    check_caches,
    check_options,
)
from opstrata.kernels._checks import FLOATS, FP8, INDICES, expect, expect_scale, refuse_option
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import matmul, widen
from opstrata.kernels._registration import (
    FP8_GPU,
    dense,
    takes_dtype,
    triton_kernel,
    with_fp8_caches,
)
from opstrata.platforms import get_platform


@op("opstrata::varlen_attention")
def varlen_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """Causal attention of the packed new tokens of B sequences, as `[T, Hq, D]`.

    A row that is in no sequence, such as padding, gets zeros, as does one that sees nothing. Slots
    that no new token of their sequence sees may hold NaN.

    Args:
        query: `[T, Hq, D]`. Each run of Hq / Hk heads shares a KV head.
        key_cache: `[pages, page_size, Hk, D]`, in the query's dtype or fp8. It holds the new tokens
            already.
        value_cache: Likewise.
        page_table: `[B, max_pages]`. Tokens on a page that is not in the cache are not seen.
        query_starts: `[B + 1]`. Sequence b has the rows from entry b up to the next, perhaps none.
            A start is clamped to the rows that there are, and to the starts before it.
        seq_lens: `[B]`. The new tokens are the last of these.
        scale: A score is `scale * q . k`.
        window: A token sees only so many, itself included.
        soft_cap: Turns a score `s` into `soft_cap * tanh(s / soft_cap)`.
        sinks: `[Hq]`. One more logit in each head's softmax, with no value.
        key_scale: One float32 element, which multiplies an fp8 cache. Only that has one.
        value_scale: Likewise.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    tensors = query, key_cache, value_cache, page_table, query_starts, seq_lens
    _check(*tensors, scale, window, soft_cap, sinks, key_scale, value_scale)
    if query.shape[0] == 0 or seq_lens.shape[0] == 0:
        return torch.zeros_like(query)
    pages, page_size, kv_heads, _ = key_cache.shape
    capacity, group = page_table.shape[1] * page_size, query.shape[1] // kv_heads
    tiles = _Tiles(query_starts, query.shape[0])

    # What each row of each tile sees, as [tiles, rows, capacity].
    table, lengths = page_table[tiles.sequence], seq_lens.clamp(0, capacity)[tiles.sequence]
    position = lengths[:, None] - tiles.from_the_end
    age = position[:, :, None] - torch.arange(capacity, device=query.device)
    in_cache = ((table >= 0) & (table < pages)).repeat_interleave(page_size, dim=1)
    seen = (age >= 0) & (tiles.from_the_end > 0)[:, :, None] & in_cache[:, None, :]
    if window is not None:
        seen = seen & (age < window)

    def gathered(cache: Tensor, factor: Tensor | None) -> Tensor:  # [tiles, Hk, capacity, D]
        tokens = widen(cache[table.clamp(0, pages - 1)].flatten(1, 2).to(query.dtype))
        tokens = tokens.where(seen.any(1)[:, :, None, None], 0).transpose(1, 2)
        return tokens if factor is None else tokens * factor

    # Scores are [tiles, Hk, rows, Hq / Hk, capacity].
    groups = widen(query)[tiles.token].unflatten(2, (kv_heads, group)).transpose(1, 2)
    scores = matmul(groups.flatten(2, 3), gathered(key_cache, key_scale).mT) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    visible = seen[:, None, :, None, :]
    scores = scores.unflatten(2, groups.shape[2:4]).where(visible, -math.inf)
    if sinks is not None:
        logit = sinks.to(scores.dtype).reshape(kv_heads, 1, group, 1)
        scores = torch.cat([scores, logit.expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., :capacity].where(visible, 0)
    out = matmul(weights.flatten(2, 3), gathered(value_cache, value_scale))
    out = out.unflatten(2, groups.shape[2:4]).transpose(1, 2).flatten(2, 3)
    packed: Tensor = out[tiles.tile_of_token, tiles.row_of_token]
    return packed.where(tiles.has_token, 0).to(query.dtype)


class _Tiles:
    """Cuts each sequence's new tokens into tiles that are as long as the mean sequence.

    So the reference needs no value on the host, and at most twice the memory that it would with it.

    Attributes:
        sequence: `[tiles]`, the one that each tile is a part of.
        token: `[tiles, rows]`, the row of the query.
        from_the_end: `[tiles, rows]`, 1 for a sequence's last token. Past that it is not positive.
        tile_of_token: `[T]`, where each row of the query went.
        row_of_token: `[T]`, likewise.
        has_token: `[T, 1, 1]`, whether it is in a sequence at all.
    """

    def __init__(self, query_starts: Tensor, tokens: int) -> None:
        batch, device = query_starts.shape[0] - 1, query_starts.device
        rows = (tokens + batch - 1) // batch
        edges = query_starts.long().clamp(0, tokens).cummax(0).values
        starts, ends = edges[:-1], edges[1:]
        tiles_each = (ends - starts + rows - 1) // rows
        tile_ends = tiles_each.cumsum(0)
        tile_starts = tile_ends - tiles_each

        tile = torch.arange((tokens + batch * (rows - 1)) // rows, device=device)
        self.sequence = (tile_ends <= tile[:, None]).sum(1).clamp(max=batch - 1)
        first = starts[self.sequence] + (tile - tile_starts[self.sequence]) * rows
        token = first[:, None] + torch.arange(rows, device=device)
        self.from_the_end = ends[self.sequence][:, None] - token
        self.token = token.clamp(max=tokens - 1)

        token = torch.arange(tokens, device=device)
        self.has_token = ((token >= edges[0]) & (token < edges[-1]))[:, None, None]
        owner = (ends <= token[:, None]).sum(1).clamp(max=batch - 1)
        within = (token - starts[owner]).clamp(min=0)
        self.tile_of_token = (tile_starts[owner] + within // rows).clamp(max=tile.shape[0] - 1)
        self.row_of_token = within % rows


@varlen_attention.register_fake
def _fake(query: Tensor, *others: Any) -> Tensor:
    _check(query, *others)
    return query.new_empty(query.shape)


def _check(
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
) -> None:
    name, device = "varlen_attention", query.device
    expect(name, "query", query, FLOATS, ("tokens", "query_heads", "head_size"))
    check_caches(name, query, key_cache, value_cache, (query.dtype, *FP8))
    expect(name, "seq_lens", seq_lens, INDICES, ("batch",), device)
    batch = seq_lens.shape[0]
    expect(name, "page_table", page_table, INDICES, (batch, "max_pages"), device)
    expect(name, "query_starts", query_starts, INDICES, (batch + 1,), device)
    check_options(name, scale, window, soft_cap)
    if sinks is not None:
        expect(name, "sinks", sinks, (query.dtype, torch.float32), (query.shape[1],), device)
    for role, factor in (("key_scale", key_scale), ("value_scale", value_scale)):
        if key_cache.dtype not in FP8:
            if factor is not None:
                raise ValueError(f"opstrata::{name}: {role} must be None unless the caches are fp8")
        elif factor is None:
            refuse_option(name, role, factor, "one float32 element, since the caches are fp8")
        else:
            expect_scale(name, role, factor, device)


def _applies(query: Tensor, key_cache: Tensor, *others: object) -> object:
    shape = query.shape  # As `head_fits`, whose frame would cost each call a fiftieth more.
    if len(shape) == 3 and shape[2] > LARGEST_HEAD:
        return HEAD_TOO_LARGE
    if key_cache.itemsize > 1:
        return True
    if reason := FP8_GPU.rejects(get_platform(query.device)):
        return Declined(reason)
    return takes_dtype(key_cache)


_FORMATS = (*dense("query", "key_cache", "value_cache"), *with_fp8_caches("query"))


@triton_kernel(varlen_attention, _FORMATS, when=_applies)
def _varlen_attention_triton(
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
    from opstrata.kernels._varlen_attention.triton_kernel import launch

    tensors = query, key_cache, value_cache, page_table, query_starts, seq_lens
    options = scale, window, soft_cap, sinks, key_scale, value_scale
    _check(*tensors, *options)
    return launch(gpu, *tensors, *options)
