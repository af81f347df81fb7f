"""The argument checks that both attention ops make."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opstrata.core import Declined
from opstrata.kernels._checks import expect, refuse_option, refuse_shape

LARGEST_HEAD = 256  # for the Triton kernels
HEAD_TOO_LARGE = Declined(f"takes a head size of at most {LARGEST_HEAD}")


def check_caches(
    name: str, query: Tensor, key_cache: Tensor, value_cache: Tensor, dtypes: Sequence[torch.dtype]
) -> None:
    (_, heads, size), device = query.shape, query.device
    expect(name, "key_cache", key_cache, dtypes, ("pages", "page_size", "kv_heads", size), device)
    pages, page_size, kv_heads, _ = key_cache.shape
    if pages == 0 or page_size == 0 or kv_heads == 0 or heads % kv_heads:
        expected = f"[pages, page_size, kv_heads, {size}], not empty, with kv_heads dividing the "
        refuse_shape(name, "key_cache", key_cache, f"{expected}{heads} heads of query")
    expect(name, "value_cache", value_cache, (key_cache.dtype,), key_cache.shape, device)


def check_options(name: str, scale: float, window: int | None, soft_cap: float | None) -> None:
    if not -math.inf < scale < math.inf:
        refuse_option(name, "scale", scale, "finite")
    if window is not None and window < 1:
        refuse_option(name, "window", window, "positive, or None to see every token")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        refuse_option(name, "soft_cap", soft_cap, "finite and positive, or None for no cap")


def head_fits(query: Tensor, *others: object) -> bool | Declined:
    """Whether a Triton kernel's tile can hold a head."""
    shape = query.shape
    return len(shape) != 3 or shape[2] <= LARGEST_HEAD or HEAD_TOO_LARGE
