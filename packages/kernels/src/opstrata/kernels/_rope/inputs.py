"""Inputs, shapes and costs of rope."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class RopeInputs(Inputs):
    def generate(
        self,
        tokens: int,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        rotary: int | None = None,
        max_position: int = 4096,
    ) -> dict[str, Any]:
        """Query and key are slices of one fused QKV projection, as they are in a model."""
        rotary = head_size // 2 * 2 if rotary is None else rotary
        if rotary % 2 or not 0 < rotary <= head_size or max_position < 1:
            raise ValueError(
                f"rope needs an even rotary from 2 to head_size ({head_size}) and a positive "
                f"max_position, got {rotary} and {max_position}"
            )
        qkv = self.normal("query", tokens, query_heads + 2 * kv_heads, head_size)
        frequencies = 10000.0 ** (torch.arange(0, rotary, 2, device=self.device) / -rotary)
        angles = torch.arange(max_position, device=self.device)[:, None] * frequencies
        cache = torch.cat([angles.cos(), angles.sin()], dim=-1)
        return {
            "positions": self.permutation(max(tokens, max_position))[:tokens] % max_position,
            "query": qkv[:, :query_heads],
            "key": qkv[:, query_heads : query_heads + kv_heads],
            "cos_sin_cache": cache.to(self.dtype_of("cos_sin_cache")),
        }

    def cost(self, arguments: Arguments) -> Cost:
        query, key, cache = arguments["query"], arguments["key"], arguments["cos_sin_cache"]
        tokens, heads = query.shape[0], query.shape[1] + key.shape[1]
        moved = 2 * nbytes(query, key) + nbytes(arguments["positions"], cache[:tokens])
        return Cost(moved, 3 * tokens * heads * cache.shape[1])

    def make_valid(self, arguments: Arguments) -> None:
        cache = arguments["cos_sin_cache"]
        self.scatter(arguments["positions"], len(cache))
        cache.clamp_(-1, 1)

    def fixed_arguments(self) -> Collection[str]:
        return ("cos_sin_cache",)

    def size_limits(self) -> Mapping[str, int]:
        return {"head_size": 576, "query_heads": 256, "kv_heads": 256}

    def peers(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        apply = self.liger("rope", "LigerRopeFunction")
        partial = arguments["cos_sin_cache"].shape[1] < arguments["query"].shape[2]
        if apply is None or partial or arguments.get("interleaved"):
            return {}

        def rotate(
            positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, **defaults: Any
        ) -> tuple[Tensor, ...]:
            # Liger works in place on [batch, heads, tokens, size], with angles already gathered.
            halves = cos_sin_cache[positions].chunk(2, dim=-1)
            cos, sin = (half.repeat(1, 1, 2) for half in halves)
            copies = (x.clone()[None].transpose(1, 2) for x in (query, key))
            return tuple(x[0].transpose(0, 1) for x in apply(*copies, cos, sin))

        return {"liger + copies": rotate}


_SMALL = {"tokens": 3, "max_position": 40}
register_inputs(
    "rope",
    RopeInputs,
    standard=[
        {**_SMALL, "query_heads": 9, "kv_heads": 3, "head_size": 64},
        {**_SMALL, "query_heads": 4, "kv_heads": 2, "head_size": 80, "rotary": 24},
    ],
    benchmark=real_shapes("query_heads", "kv_heads", "head_size"),
)
