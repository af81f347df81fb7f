"""Inputs, shapes and costs of the cache write."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


def _kept(slots: Tensor) -> int:
    return slots.numel() if slots.is_meta else int((slots >= 0).sum())


register_inputs(
    "write_kv_cache",
    WriteKvCacheInputs,
    standard=[
        {"tokens": 7, "kv_heads": 3, "head_size": 64, "padding": 2},
        {"tokens": 5, "kv_heads": 2, "head_size": 80, "page_size": 3},
    ],
    benchmark=real_shapes("kv_heads", "head_size"),
)
