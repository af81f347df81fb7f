"""Attention over one sequence, forward and backward, in float32 and a few rows at a time.

Every tensor here is [heads, length, size], and a log-sum-exp is [heads, length]. There may be fewer
heads of keys and values than of queries.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_SCORES = 2**22  # That are held at once.


@dataclass(frozen=True)
class Attention:
    """What one call asks for.

    Attributes:
        scale: Of the scores. None is one over the root of the head's size.
        left: How many keys before its own a query sees. None is all of them.
        right: How many after its own, which is 0 in causal attention.
        is_top_left: The first query's own key is the first. Otherwise the last one's is the last.
        dropout_p: The share of the probabilities that is dropped.
        seed: With the sequence's number, it decides which are.
        empty_logsumexp: That of a query which sees no key. Its output is zero.
    """

    scale: float | None = None
    left: int | None = None
    right: int | None = None
    is_top_left: bool = False
    dropout_p: float = 0.0
    seed: int = 0
    empty_logsumexp: float = 0.0


@dataclass(frozen=True)
class Sequence:
    """One sequence of a batch. The bias is [heads, queries, keys]."""

    number: int
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None


def attend(attention: Attention, sequence: Sequence, out: Tensor) -> Tensor:
    """Writes the output, and gives the log-sum-exp."""
    query, key, value = sequence.query.float(), sequence.key.float(), sequence.value.float()
    if _fits_the_cpus_kernel(attention, sequence):
        result, logsumexp = torch._scaled_dot_product_flash_attention_for_cpu(
            query[None], key[None], value[None], 0.0, attention.right == 0, scale=attention.scale
        )
        out.copy_(result[0])
        return logsumexp[0]

    key, value = _for_each_head(key, query), _for_each_head(value, query)
    logsumexp = query.new_empty(query.shape[:2])
    for rows, kept in _tiles(attention, sequence):
        scores = _scores(attention, sequence, query, key, rows)
        total = scores.logsumexp(-1)
        total.masked_fill_(total == -math.inf, attention.empty_logsumexp)
        logsumexp[:, rows] = total
        out[:, rows] = ((scores - total[..., None]).exp_() * kept) @ value
    return logsumexp


def attend_backward(
    attention: Attention,
    sequence: Sequence,
    grads: Sequence,
    grad_out: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_logsumexp: Tensor | None = None,
) -> None:
    """Writes the gradient of each of the sequence's tensors into its twin in `grads`.

    As on the GPU, the probabilities come from the log-sum-exp that is given, so that attention
    that was split over its keys and merged has the right gradients.
    """
    query, grad_out = sequence.query.float(), grad_out.float()
    key = _for_each_head(sequence.key.float(), query)
    value = _for_each_head(sequence.value.float(), query)
    grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
    row_terms = (grad_out * out).sum(-1)
    if grad_logsumexp is not None:
        row_terms -= grad_logsumexp
    scale = _scale(attention, query)
    for rows, kept in _tiles(attention, sequence):
        scores = _scores(attention, sequence, query, key, rows)
        probabilities = (scores - logsumexp[:, rows, None]).exp_()
        grad_value += (probabilities * kept).mT @ grad_out[:, rows]
        grad_probabilities = grad_out[:, rows] @ value.mT * kept
        grad_scores = probabilities * (grad_probabilities - row_terms[:, rows, None])
        grads.query[:, rows] = grad_scores @ key * scale
        grad_key += grad_scores.mT @ query[:, rows] * scale
        if grads.bias is not None:
            grads.bias[:, rows] = grad_scores
    groups = (len(sequence.key), -1)
    grads.key.copy_(grad_key.unflatten(0, groups).sum(1))
    grads.value.copy_(grad_value.unflatten(0, groups).sum(1))


def _fits_the_cpus_kernel(attention: Attention, sequence: Sequence) -> bool:
    query, key, value = sequence.query, sequence.key, sequence.value
    if attention.dropout_p or attention.left is not None or sequence.bias is not None:
        return False
    if not query.numel() or not key.numel() or query.size(2) != value.size(2):
        return False
    if attention.right is None:
        return True
    return attention.right == 0 and (attention.is_top_left or query.size(1) == key.size(1))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    if len(shared) == len(query):
        return shared
    return shared.repeat_interleave(len(query) // len(shared), dim=0)


def _scale(attention: Attention, query: Tensor) -> float:
    return 1 / math.sqrt(query.size(2)) if attention.scale is None else attention.scale


def _tiles(attention: Attention, sequence: Sequence) -> Iterator[tuple[slice, Tensor | float]]:
    """Each run of queries, and what dropout multiplies its probabilities by."""
    heads, queries, keys = *sequence.query.shape[:2], sequence.key.size(1)
    step = max(_MOST_SCORES // max(heads * keys, 1), 1)
    generator = torch.Generator().manual_seed(attention.seed + sequence.number)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        if attention.dropout_p:
            kept = torch.empty(heads, stop - start, keys, dtype=torch.float32)
            kept.bernoulli_(1 - attention.dropout_p, generator=generator)
            yield slice(start, stop), kept.div_(1 - attention.dropout_p or 1)
        else:
            yield slice(start, stop), 1.0


def _scores(
    attention: Attention, sequence: Sequence, query: Tensor, key: Tensor, rows: slice
) -> Tensor:
    scores = (query[:, rows] @ key.mT).mul_(_scale(attention, query))
    if sequence.bias is not None:
        scores += sequence.bias[:, rows]
    own_keys = torch.arange(rows.start, rows.stop)
    if not attention.is_top_left:
        own_keys += key.size(1) - query.size(1)
    ahead = torch.arange(key.size(1)) - own_keys[:, None]
    if attention.left is not None:
        scores.masked_fill_(ahead < -attention.left, -math.inf)
    if attention.right is not None:
        scores.masked_fill_(ahead > attention.right, -math.inf)
    return scores
