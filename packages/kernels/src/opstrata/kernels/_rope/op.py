"""Rotary position embedding."""

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, INDICES, expect, refuse_shape
from opstrata.kernels._inductor import register_inductor
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::rope")
def rope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """The query and the key with their first R features rotated. The rest pass through.

    They are computed in float32 and rounded once.

    Args:
        positions: `[T]`. A token whose position is outside the cache is not rotated.
        query: `[T, Hq, D]`.
        key: `[T, Hk, D]`.
        cos_sin_cache: `[max_position, R]`, in the query's dtype or float32. A row holds R / 2
            cosines and then as many sines.
        interleaved: Pair neighbours, and not the two halves of the R features.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check(positions, query, key, cos_sin_cache)
    clamped = positions.clamp(0, cos_sin_cache.shape[0] - 1)
    known = (clamped == positions)[:, None, None]
    angles = widen(cos_sin_cache.index_select(0, clamped))[:, None, :]
    pairs = angles.shape[-1] // 2
    cos, sin = angles[..., :pairs].where(known, 1.0), angles[..., pairs:].where(known, 0.0)
    return _rotate(query, cos, sin, interleaved), _rotate(key, cos, sin, interleaved)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    turning = widen(x[..., : 2 * pairs])
    if interleaved:
        even, odd = turning[..., 0::2], turning[..., 1::2]
        parts = [(even * cos - odd * sin).to(x.dtype), (odd * cos + even * sin).to(x.dtype)]
        turned = torch.stack(parts, dim=-1)
    else:
        # (a, b) * cos + (b, a) * (-sin, sin), which compiles to one loop and one allocation.
        halves, signs = turning.unflatten(-1, (2, pairs)), torch.arange(-1, 2, 2, device=x.device)
        crossed = halves.flip(-2) * (sin[..., None, :] * signs[:, None])
        turned = (halves * cos[..., None, :] + crossed).to(x.dtype)
    if 2 * pairs == x.shape[-1]:
        return turned.flatten(-2)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], dim=-1)


def _check(positions: Tensor, query: Tensor, key: Tensor, cache: Tensor) -> None:
    expect("rope", "query", query, FLOATS, ("tokens", "query_heads", "head_size"))
    (tokens, _, size), dtype, device = query.shape, query.dtype, query.device
    expect("rope", "positions", positions, INDICES, (tokens,), device)
    expect("rope", "key", key, (dtype,), (tokens, "kv_heads", size), device)
    expect("rope", "cos_sin_cache", cache, (dtype, torch.float32), ("max_position", "R"), device)
    rows, rotary = cache.shape
    if rows == 0 or rotary % 2 or not 0 < rotary <= size:
        expected = f"[max_position, R], not empty, with R even and at most the head size {size}"
        refuse_shape("rope", "cos_sin_cache", cache, expected)


@triton_kernel(rope, dense("query", "key", or_float32=["cos_sin_cache"]))
def _rope_triton(
    gpu: Gpu,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    from opstrata.kernels._rope.triton_kernel import launch

    _check(positions, query, key, cos_sin_cache)
    return launch(gpu, positions, query, key, cos_sin_cache, interleaved)


register_inductor(rope, tokens={"positions": 1, "query": 1, "key": 1}, tables=["cos_sin_cache"])
