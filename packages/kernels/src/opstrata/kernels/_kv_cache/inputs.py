"""Inputs, shapes and costs of the cache write."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class WriteKvCacheInputs(Inputs):
    def generate(
        self, tokens: int, kv_heads: int, head_size: int, page_size: int = 16, padding: int = 0
    ) -> dict[str, Any]:
        """Slots are scattered and distinct, except that `padding` of them, or half, are -1."""
        if page_size < 1:
            raise ValueError(f"write_kv_cache needs a positive page_size, got {page_size}")
        cache = (math.ceil(tokens / page_size) + 2, page_size, kv_heads, head_size)
        slots = self.permutation(cache[0] * page_size)[:tokens].clone()
        slots[1 : 2 * padding : 2] = -1
        fused = self.normal("key", tokens, 2 * kv_heads, head_size)
        return {
            "key": fused[:, :kv_heads],
            "value": fused[:, kv_heads:],
            "key_cache": self.normal("key_cache", *cache),
            "value_cache": self.normal("value_cache", *cache),
            "slots": slots,
        }

    def cost(self, arguments: Arguments) -> Cost:
        slots, new = arguments["slots"], arguments["key"][:1]
        return Cost(nbytes(slots) + 4 * nbytes(new) * _kept(slots))

    def make_valid(self, arguments: Arguments) -> None:
        slots, capacity = arguments["slots"], math.prod(arguments["key_cache"].shape[:2])
        self.scatter(slots, capacity)
        slots[capacity:] = -1

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {"key": [math.inf, math.nan], "value": [-math.inf]}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        def index_put(
            key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
        ) -> None:
            place = (slots // key_cache.shape[1], slots % key_cache.shape[1])
            key_cache.index_put_(place, key)
            value_cache.index_put_(place, value)

        slots = arguments["slots"]
        return {"index_put_": index_put} if _kept(slots) == slots.numel() else {}


class WriteFp8KvCacheInputs(WriteKvCacheInputs):
    def generate(
        self, tokens: int, kv_heads: int, head_size: int, page_size: int = 16, padding: int = 0
    ) -> dict[str, Any]:
        """The value's scale is so small that its largest elements saturate."""
        arguments = super().generate(tokens, kv_heads, head_size, page_size, padding)
        for role in ("key_cache", "value_cache"):
            arguments[role] = arguments[role].to(self.fp8_of(role))
        return {**arguments, "key_scale": self.scale(0.03), "value_scale": self.scale(0.005)}

    def cost(self, arguments: Arguments) -> Cost:
        slots, new = arguments["slots"], arguments["key"][:1]
        small = nbytes(slots, arguments["key_scale"], arguments["value_scale"])
        return Cost(small + 2 * (nbytes(new) + new.numel()) * _kept(slots))

    def make_valid(self, arguments: Arguments) -> None:
        super().make_valid(arguments)
        arguments["key_scale"].fill_(0.03)
        arguments["value_scale"].fill_(0.03)

    def fixed_arguments(self) -> Collection[str]:
        return ("key_scale", "value_scale")

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if not (plain := super().baselines(arguments)):
            return {}

        def quantize_and_put(
            key: Tensor, value: Tensor, key_scale: Tensor, value_scale: Tensor, **others: Tensor
        ) -> None:
            limits = torch.finfo(dtype := others["key_cache"].dtype)
            key, value = (
                (new.float() / scale).clamp_(limits.min, limits.max).to(dtype)
                for new, scale in ((key, key_scale), (value, value_scale))
            )
            plain["index_put_"](key, value, **others)

        return {"divide + index_put_": quantize_and_put}


def _kept(slots: Tensor) -> int:
    return slots.numel() if slots.is_meta else int((slots >= 0).sum())


_STANDARD = [
    {"tokens": 7, "kv_heads": 3, "head_size": 64, "padding": 2},
    {"tokens": 5, "kv_heads": 2, "head_size": 80, "page_size": 3},
]
_REAL = real_shapes("kv_heads", "head_size")
register_inputs("write_kv_cache", WriteKvCacheInputs, standard=_STANDARD, benchmark=_REAL)
register_inputs("write_fp8_kv_cache", WriteFp8KvCacheInputs, standard=_STANDARD, benchmark=_REAL)
