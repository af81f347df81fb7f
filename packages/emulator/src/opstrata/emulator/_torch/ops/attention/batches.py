"""What the fused attention ops share: how a batch holds its sequences, and dropout's seed."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.attention.arithmetic import Sequence


def split(batch: Tensor, starts: Tensor | None, lengths: Tensor | None = None) -> list[Tensor]:
    """A view of each sequence, as [heads, length, size].

    The batch is [sequences, length, heads, size]. With `starts` they are packed end to end instead,
    in [tokens, heads, size] or a batch of one. `lengths` says how much of each is in use.
    """
    if starts is None:
        return list(batch.transpose(1, 2))
    if starts.dtype != torch.int32:
        raise RuntimeError(f"cu_seqlens must have dtype int32, but has {starts.dtype}")
    packed = (batch[0] if batch.dim() == 4 else batch).transpose(0, 1)
    spans = list(itertools.pairwise(starts.tolist()))
    if lengths is not None:
        spans = [(a, a + used) for (a, _), used in zip(spans, lengths.tolist(), strict=True)]
    return [packed.narrow(1, start, stop - start) for start, stop in spans]


def sequences_of(
    queries: Iterable[Tensor],
    keys: Iterable[Tensor],
    values: Iterable[Tensor],
    bias: Tensor | None = None,
) -> list[Sequence]:
    return [
        Sequence(number, query, key, value, None if bias is None else bias[number])
        for number, (query, key, value) in enumerate(zip(queries, keys, values, strict=True))
    ]


def check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    """The heads are the last dimension but one."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    if any(each.stride(-1) != 1 for each in (query, key, value)):
        raise RuntimeError("Input tensor must have contiguous last dimension")
    if query.size(-2) % key.size(-2):
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    if key.size(-1) != query.size(-1) or key.shape[:-1] != value.shape[:-1]:
        shapes = ", ".join(str(list(each.shape)) for each in (query, key, value))
        raise RuntimeError(f"the shapes of query, key and value do not match: {shapes}")


def draw_seed(dropout_p: float) -> int:
    """While a random op runs, the CPU's generator is seeded by the GPU's."""
    return int(torch.randint(2**62, ())) if dropout_p else 0


def read_seed(state: Tensor | None, dropout_p: float) -> int:
    return int(state.flatten()[0].item()) if dropout_p and state is not None else 0


def swapped(*tensors: Tensor) -> list[Tensor]:
    """Between [batch, heads, length, size] and [batch, length, heads, size]."""
    return [each.transpose(1, 2) for each in tensors]
