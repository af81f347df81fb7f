"""Inputs, shapes and costs of decode attention."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opstrata.kernels._attention.checks import LARGEST_HEAD
from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost


class PagedAttentionInputs(Inputs):
    def generate(
        self,
        tokens: int,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        context: int = 1024,
        page_size: int = 16,
        shortest: int | None = None,
    ) -> dict[str, Any]:
        """`tokens` sequences, whose lengths fall evenly from `context` to `shortest`.

        Pages are in random order, and every slot that no sequence uses holds NaN.
        """
        if min(kv_heads, head_size, page_size) < 1 or query_heads % kv_heads:
            raise ValueError(
                "paged_attention needs positive sizes, and kv_heads to divide query_heads; got "
                f"{query_heads=}, {kv_heads=}, {head_size=}, {page_size=}"
            )
        each = math.ceil(context / page_size)
        last = context if shortest is None else min(shortest, context)
        lengths = torch.linspace(context, last, tokens, device=self.device).round().int()
        pages = tokens * each + 1
        table = self.permutation(pages)[1:].view(tokens, each)
        used = torch.arange(each * page_size, device=self.device) < lengths[:, None]
        unused = torch.ones(pages, page_size, 1, 1, dtype=torch.bool, device=self.device)
        unused[table] = ~used.view(tokens, each, page_size, 1, 1)
        caches = {
            role: self.normal(role, pages, page_size, kv_heads, head_size).masked_fill_(
                unused, math.nan
            )
            for role in ("key_cache", "value_cache")
        }
        return {
            "query": self.normal("query", tokens, query_heads, head_size),
            **caches,
            "page_table": table.int(),
            "seq_lens": lengths,
            "scale": head_size**-0.5,
        }

    def cost(self, arguments: Arguments) -> Cost:
        query, cache, table = arguments["query"], arguments["key_cache"], arguments["page_table"]
        seen = [min(length, arguments.get("window") or length) for length in _lengths(arguments)]
        entries = sum(math.ceil(length / cache.shape[1]) for length in seen)
        indices = entries * table.element_size() + nbytes(arguments["seq_lens"])
        moved = 2 * nbytes(query) + 2 * sum(seen) * nbytes(cache[0, 0]) + indices
        return Cost(moved, 4 * sum(seen) * query.shape[1] * query.shape[2])

    def make_valid(self, arguments: Arguments) -> None:
        table, (pages, page_size) = arguments["page_table"], arguments["key_cache"].shape[:2]
        self.scatter(table, pages)
        arguments["seq_lens"].fill_(table.shape[1] * page_size)

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {}

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"scale": [0.3], "window": [1, 24, 550], "soft_cap": [1.5, 50.0]}

    def size_limits(self) -> Mapping[str, int]:
        return {
            "head_size": LARGEST_HEAD,
            "query_heads": 128,
            "kv_heads": 16,
            "page_size": 256,
            "context": 8192,
        }

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        lengths = set(_lengths(arguments))
        if (
            len(lengths) != 1
            or 0 in lengths
            or arguments.get("window")
            or arguments.get("soft_cap")
        ):
            return {}
        (length,) = lengths

        def attend(
            query: Tensor,
            key_cache: Tensor,
            value_cache: Tensor,
            page_table: Tensor,
            scale: float,
            **_: Any,
        ) -> Tensor:
            keys, values = (
                cache[page_table].flatten(1, 2)[:, :length].transpose(1, 2)
                for cache in (key_cache, value_cache)
            )
            groups = query.unflatten(1, (keys.shape[1], -1))
            return scaled_dot_product_attention(groups, keys, values, scale=scale).flatten(1, 2)

        return {"gather + sdpa": attend}


def _lengths(arguments: Arguments) -> list[int]:
    """A meta tensor has no values, so there every sequence is taken to fill its table."""
    lengths = arguments["seq_lens"]
    capacity = arguments["page_table"].shape[1] * arguments["key_cache"].shape[1]
    return [capacity] * len(lengths) if lengths.is_meta else lengths.clamp(0, capacity).tolist()


_CONTEXTS = {1: (4096, 32768), 64: (4096,), 256: (1024,)}  # for each batch
register_inputs(
    "paged_attention",
    PagedAttentionInputs,
    standard=[
        {
            "tokens": 3,
            "query_heads": 6,
            "kv_heads": 2,
            "head_size": 64,
            "context": 70,
            "shortest": 0,
        },
        {
            "tokens": 2,
            "query_heads": 4,
            "kv_heads": 1,
            "head_size": 80,
            "context": 600,
            "page_size": 24,
            "shortest": 130,
        },
    ],
    benchmark=[
        {**shape, "context": context}
        for shape in real_shapes("query_heads", "kv_heads", "head_size", tokens=tuple(_CONTEXTS))
        for context in _CONTEXTS[shape["tokens"]]
    ],
)
