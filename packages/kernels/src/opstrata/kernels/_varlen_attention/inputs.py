"""Inputs, shapes and costs of attention over packed sequences."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opstrata.kernels._attention.checks import LARGEST_HEAD
from opstrata.kernels._checks import FP8
from opstrata.kernels._inputs import Arguments, Inputs, nbytes, real_shapes, register_inputs
from opstrata.signatures import Cost

_FP8_SCALE = 0.03


class VarlenAttentionInputs(Inputs):
    def generate(
        self,
        tokens: int,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        context: int = 0,
        decodes: int = 0,
        idle: int = 0,
        page_size: int = 16,
        sinks: bool = False,
    ) -> dict[str, Any]:
        """`decodes` sequences with one new token, `idle` with none, and a prompt with the rest.

        Each has `context` earlier tokens. Pages are in random order, and every slot that no
        sequence uses holds NaN.
        """
        if min(kv_heads, head_size, page_size) < 1 or query_heads % kv_heads:
            raise ValueError(
                "varlen_attention needs positive sizes, and kv_heads to divide query_heads; got "
                f"{query_heads=}, {kv_heads=}, {head_size=}, {page_size=}"
            )
        decodes = min(decodes, tokens)
        counts = [1] * decodes + [0] * idle
        if tokens > decodes:
            counts.append(tokens - decodes)
        lengths = self._indices([context + count for count in counts])
        each = math.ceil((context + max(counts, default=0)) / page_size)
        pages = len(counts) * each + 1
        table = self.permutation(pages)[1:].view(len(counts), each)
        used = torch.arange(each * page_size, device=self.device) < lengths[:, None]
        unused = torch.ones(pages, page_size, 1, 1, dtype=torch.bool, device=self.device)
        unused[table] = ~used.view(len(counts), each, page_size, 1, 1)

        def cache(role: str) -> Tensor:
            values = self.randn(pages, page_size, kv_heads, head_size, dtype=torch.float32)
            values /= _FP8_SCALE if self.dtype_of(role) in FP8 else 1
            return values.masked_fill_(unused, math.nan).to(self.dtype_of(role))

        arguments = {
            "query": self.normal("query", tokens, query_heads, head_size),
            "key_cache": cache("key_cache"),
            "value_cache": cache("value_cache"),
            "page_table": table.int(),
            "query_starts": self._indices([0, *itertools.accumulate(counts)]),
            "seq_lens": lengths,
            "scale": head_size**-0.5,
        }
        if sinks:
            arguments["sinks"] = self.randn(query_heads, dtype=torch.float32).add_(2)
        if self.dtype_of("key_cache") in FP8:
            arguments["key_scale"] = self.scale(_FP8_SCALE)
            arguments["value_scale"] = self.scale(2 * _FP8_SCALE)
        return arguments

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def cost(self, arguments: Arguments) -> Cost:
        query, cache, table = arguments["query"], arguments["key_cache"], arguments["page_table"]
        keys = entries = scores = 0
        for count, length in _sequences(arguments):
            window = arguments.get("window") or length
            seen = min(length, window + count - 1) if count else 0
            keys += seen
            entries += math.ceil(seen / cache.shape[1])
            scores += sum(min(length - back, window) for back in range(min(count, length)))
        indices = nbytes(arguments["query_starts"], arguments["seq_lens"])
        indices += entries * table.element_size()
        moved = 2 * nbytes(query) + 2 * keys * nbytes(cache[0, 0]) + indices
        return Cost(moved, 4 * scores * query.shape[1] * query.shape[2])

    def make_valid(self, arguments: Arguments) -> None:
        table, (pages, page_size) = arguments["page_table"], arguments["key_cache"].shape[:2]
        self.scatter(table, pages)
        arguments["seq_lens"].fill_(table.shape[1] * page_size)
        counts = _even_counts(len(arguments["query"]), len(table))
        arguments["query_starts"].copy_(self._indices([0, *itertools.accumulate(counts)]))
        for role in ("key_scale", "value_scale"):
            if arguments.get(role) is not None:
                arguments[role].fill_(1.0)

    def fixed_arguments(self) -> Collection[str]:
        return ("key_scale", "value_scale")

    def nonfinite_values(self) -> Mapping[str, Sequence[float]]:
        return {}

    def option_values(self) -> Mapping[str, Sequence[Any]]:
        return {"scale": [0.3], "window": [1, 24, 150], "soft_cap": [1.5, 50.0]}

    def size_limits(self) -> Mapping[str, int]:
        sizes = {"head_size": LARGEST_HEAD, "query_heads": 128, "kv_heads": 16, "page_size": 256}
        return {**sizes, "tokens": 1100, "context": 4200, "decodes": 300, "idle": 300}

    def baselines(self, arguments: Arguments) -> dict[str, Callable[..., Any]]:
        if any(
            arguments.get(name) is not None for name in ("window", "soft_cap", "sinks", "key_scale")
        ):
            return {}
        sequences = _sequences(arguments)

        def attend(
            query: Tensor,
            key_cache: Tensor,
            value_cache: Tensor,
            page_table: Tensor,
            scale: float,
            **_: Any,
        ) -> Tensor:
            parts = []
            chunks = query.split([count for count, _ in sequences])
            for new, pages, (count, length) in zip(chunks, page_table, sequences, strict=True):
                keys, values = (
                    cache[pages].flatten(0, 1)[None, :length].transpose(1, 2)
                    for cache in (key_cache, value_cache)
                )
                options: dict[str, Any] = {"is_causal": count == length}
                if 1 < count < length:
                    everything = torch.ones(count, length, dtype=torch.bool, device=query.device)
                    options["attn_mask"] = everything.tril(length - count)
                out = scaled_dot_product_attention(
                    new[None].transpose(1, 2), keys, values, scale=scale, enable_gqa=True, **options
                )
                parts.append(out[0].transpose(0, 1))
            return torch.cat(parts)

        return {"gather + sdpa for each sequence": attend} if sequences else {}


def _sequences(arguments: Arguments) -> list[tuple[int, int]]:
    """Each one's new tokens and length. Meta tensors have no values, so there all are alike."""
    table, lengths = arguments["page_table"], arguments["seq_lens"]
    capacity = table.shape[1] * arguments["key_cache"].shape[1]
    if lengths.is_meta:
        return [(count, capacity) for count in _even_counts(len(arguments["query"]), len(table))]
    counts = arguments["query_starts"].diff().clamp(min=0).tolist()
    return list(zip(counts, lengths.clamp(0, capacity).tolist(), strict=True))


def _even_counts(tokens: int, batch: int) -> list[int]:
    return [(tokens + index) // batch for index in range(batch)]


# A whole prompt, a later chunk of one, a chunk beside decodes, and one decode on its own.
_STEPS = (
    {"tokens": 2048},
    {"tokens": 512, "context": 4096},
    {"tokens": 512, "context": 1024, "decodes": 32},
    {"tokens": 1, "context": 4096},
)
register_inputs(
    "varlen_attention",
    VarlenAttentionInputs,
    standard=[
        {
            "tokens": 27,
            "query_heads": 6,
            "kv_heads": 2,
            "head_size": 64,
            "context": 20,
            "decodes": 2,
            "idle": 1,
        },
        {
            "tokens": 5,
            "query_heads": 4,
            "kv_heads": 1,
            "head_size": 80,
            "context": 200,
            "decodes": 1,
            "page_size": 24,
            "sinks": True,
        },
    ],
    benchmark=[
        {**shape, **step}
        for shape in real_shapes("query_heads", "kv_heads", "head_size", tokens=[1])
        for step in _STEPS
    ],
)
