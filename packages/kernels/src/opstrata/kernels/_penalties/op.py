"""Counting a sequence's tokens, and the sampling penalties that follow from the counts."""

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, INDICES, expect, refuse_option, refuse_shape
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel
from opstrata.signatures import format_signatures


@op("opstrata::get_token_bin_counts_and_mask")
def get_token_bin_counts_and_mask(
    tokens: Tensor, vocab_size: int, num_seqs: int
) -> tuple[Tensor, Tensor]:
    """How often each id occurs in each row, as int64, and whether it does, as bool.

    Both are `[num_seqs, vocab_size]`.

    Args:
        tokens: `[num_seqs, L]`. An id outside the vocabulary, such as the paddings `vocab_size` and
            -1, is not counted.
        vocab_size: How many ids there are.
        num_seqs: The number of rows.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check_counts(tokens, vocab_size, num_seqs)
    counts = _count(tokens, vocab_size)
    return counts, counts > 0


@op("opstrata::apply_penalties")
def apply_penalties(
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> Tensor:
    """New logits with each sequence's penalties. They are computed in float32 and rounded once.

    Each penalty is `[num_seqs]`, in the logits' dtype or float32. `repetition` applies first.

    Args:
        logits: `[num_seqs, vocab]`.
        prompt_tokens: `[num_seqs, L]`. Ids outside the vocabulary are padding.
        output_tokens: Likewise, with a length of its own.
        presence: Each id in the output loses this once.
        frequency: Each id in the output loses this for each occurrence.
        repetition: For ids in the prompt or the output, it divides a positive logit and multiplies
            any other.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check_penalties(logits, prompt_tokens, output_tokens, presence, frequency, repetition)
    scores, vocab = widen(logits), logits.shape[1]
    presence, frequency, repetition = (
        each.to(scores.dtype)[:, None] for each in (presence, frequency, repetition)
    )
    counts = _count(output_tokens, vocab)
    generated = counts > 0
    repeated = generated | (_count(prompt_tokens, vocab) > 0)
    scores = torch.where(scores > 0, scores / repetition, scores * repetition).where(
        repeated, scores
    )
    return (scores - frequency * counts - presence).where(generated, scores).to(logits.dtype)


def _count(tokens: Tensor, vocab: int) -> Tensor:
    tokens = tokens.long()
    clamped = tokens.clamp(0, vocab - 1)
    counts = tokens.new_zeros((tokens.shape[0], vocab))
    return counts.scatter_add_(1, clamped, (clamped == tokens).long())


def _check_counts(tokens: Tensor, vocab_size: int, num_seqs: int) -> None:
    name = "get_token_bin_counts_and_mask"
    expect(name, "tokens", tokens, INDICES, ("num_seqs", "length"))
    if vocab_size < 1:
        refuse_option(name, "vocab_size", vocab_size, "positive")
    if num_seqs != tokens.shape[0]:
        refuse_option(name, "num_seqs", num_seqs, f"the {tokens.shape[0]} rows of tokens")


def _check_penalties(
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> None:
    name = "apply_penalties"
    expect(name, "logits", logits, FLOATS, ("num_seqs", "vocab"))
    (rows, vocab), dtypes, device = logits.shape, (logits.dtype, torch.float32), logits.device
    if vocab == 0:
        refuse_shape(name, "logits", logits, "[num_seqs, vocab] with a vocab of at least 1")
    expect(name, "prompt_tokens", prompt_tokens, INDICES, (rows, "length"), device)
    expect(name, "output_tokens", output_tokens, INDICES, (rows, "length"), device)
    expect(name, "presence", presence, dtypes, (rows,), device)
    expect(name, "frequency", frequency, dtypes, (rows,), device)
    expect(name, "repetition", repetition, dtypes, (rows,), device)


@triton_kernel(get_token_bin_counts_and_mask, format_signatures("tokens", "dense", INDICES))
def _counts_triton(
    gpu: Gpu, tokens: Tensor, vocab_size: int, num_seqs: int
) -> tuple[Tensor, Tensor]:
    from opstrata.kernels._penalties.triton_kernel import launch_counts

    _check_counts(tokens, vocab_size, num_seqs)
    return launch_counts(gpu, tokens, vocab_size)


@triton_kernel(apply_penalties, dense("logits", or_float32=["presence", "frequency", "repetition"]))
def _apply_penalties_triton(
    gpu: Gpu,
    logits: Tensor,
    prompt_tokens: Tensor,
    output_tokens: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> Tensor:
    from opstrata.kernels._penalties.triton_kernel import launch_penalties

    _check_penalties(logits, prompt_tokens, output_tokens, presence, frequency, repetition)
    return launch_penalties(
        gpu, logits, prompt_tokens, output_tokens, presence, frequency, repetition
    )
