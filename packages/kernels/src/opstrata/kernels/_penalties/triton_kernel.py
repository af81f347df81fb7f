# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Counts and penalties: one dense pass over the vocabulary, then work only where the tokens point.

The penalties never build a dense table of counts, which would be several times the logits' bytes.
Their tally is left uninitialised except at the output's own ids.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import cdiv, own_indices

_BLOCK = 4096  # of the vocabulary
_IDS = 512


def launch_counts(gpu: Gpu, tokens: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    rows, length = tokens.shape
    counts = gpu.empty((rows, vocab), torch.int64)
    present = gpu.empty((rows, vocab), torch.bool)
    if rows:
        gpu.launch(clear_kernel, (rows, cdiv(vocab, _BLOCK)), counts, present, vocab, _BLOCK)
        gpu.launch(
            count_kernel, (rows, _blocks(length)), *_ids(tokens), counts, present, vocab, _IDS
        )
    return counts, present


def launch_penalties(
    gpu: Gpu,
    logits: Tensor,
    prompt: Tensor,
    output: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> Tensor:
    rows, vocab = logits.shape
    out = gpu.empty((rows, vocab), logits.dtype)
    if not rows:
        return out
    tally = gpu.empty((rows, vocab), torch.int32)
    shared = (logits, logits.stride(), out, tally, *_ids(output))
    repeat = (repetition, repetition.stride(0))
    longest = max(prompt.shape[1], output.shape[1])
    gpu.launch(copy_kernel, (rows, cdiv(vocab, _BLOCK)), *shared, vocab, _IDS, _BLOCK)
    gpu.launch(
        prompt_kernel, (rows, _blocks(longest)), *shared, *_ids(prompt), *repeat, vocab, _IDS
    )
    gpu.launch(
        output_kernel,
        (rows, _blocks(output.shape[1])),
        *shared,
        *repeat,
        presence,
        presence.stride(0),
        frequency,
        frequency.stride(0),
        vocab,
        _IDS,
    )
    return out


def _blocks(length: int) -> int:
    """At least one, so that the first call compiles every kernel, even with no output yet."""
    return max(cdiv(length, _IDS), 1)


def _ids(tokens: Tensor) -> tuple[Tensor | int, ...]:
    return tokens, tokens.shape[1], *tokens.stride()


def _loose(*names: str) -> list[str]:
    """The arguments that `_ids` fills; lengths and strides change at every step of decoding."""
    return [name + part for name in names for part in ("", "_length", "_row", "_column")]


@triton.jit
def _load_ids(tokens, length, row_stride, column_stride, index, VOCAB: tl.constexpr):
    """The ids at these places in this program's sequence, and which are in the vocabulary."""
    start = tokens + tl.program_id(0).to(tl.int64) * row_stride
    ids = tl.load(start + index * column_stride, mask=index < length, other=-1).to(tl.int64)
    return ids, (ids >= 0) & (ids < VOCAB)


@triton.jit
def _repeated(logits, strides, ids, known, repetition, repetition_stride):
    row = tl.program_id(0).to(tl.int64)
    scores = tl.load(logits + row * strides[0] + ids * strides[1], mask=known).to(tl.float32)
    penalty = tl.load(repetition + row * repetition_stride).to(tl.float32)
    return tl.where(scores > 0, scores / penalty, scores * penalty)


@triton.jit
def clear_kernel(counts, present, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    column = own_indices(BLOCK, 1)
    place = tl.program_id(0).to(tl.int64) * VOCAB + column
    tl.store(counts + place, 0, mask=column < VOCAB)
    tl.store(present + place, 0, mask=column < VOCAB)


@triton.jit(do_not_specialize=_loose("tokens"))
def count_kernel(
    tokens,
    tokens_length,
    tokens_row,
    tokens_column,
    counts,
    present,
    VOCAB: tl.constexpr,
    IDS: tl.constexpr,
):
    index = own_indices(IDS, 1)
    ids, known = _load_ids(tokens, tokens_length, tokens_row, tokens_column, index, VOCAB)
    place = tl.program_id(0).to(tl.int64) * VOCAB + ids
    before = tl.atomic_add(counts + place, 1, mask=known, sem="relaxed")
    tl.store(present + place, 1, mask=known & (before == 0))


@triton.jit(do_not_specialize=_loose("output"))
def copy_kernel(
    logits,
    strides,
    out,
    tally,
    output,
    output_length,
    output_row,
    output_column,
    VOCAB: tl.constexpr,
    IDS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copy the logits, and clear the tally at the output's ids."""
    row, column = tl.program_id(0).to(tl.int64), own_indices(BLOCK, 1)
    scores = tl.load(logits + row * strides[0] + column * strides[1], mask=column < VOCAB)
    tl.store(out + row * VOCAB + column, scores, mask=column < VOCAB)
    for start in range(tl.program_id(1) * IDS, output_length, tl.num_programs(1) * IDS):
        index = start + tl.arange(0, IDS).to(tl.int64)
        ids, known = _load_ids(output, output_length, output_row, output_column, index, VOCAB)
        tl.store(tally + row * VOCAB + ids, 0, mask=known)


@triton.jit(do_not_specialize=[*_loose("output", "prompt"), "repetition", "repetition_stride"])
def prompt_kernel(
    logits,
    strides,
    out,
    tally,
    output,
    output_length,
    output_row,
    output_column,
    prompt,
    prompt_length,
    prompt_row,
    prompt_column,
    repetition,
    repetition_stride,
    VOCAB: tl.constexpr,
    IDS: tl.constexpr,
):
    """Penalise the prompt's ids, and count the output's. A repeated id stores the same value."""
    start, index = tl.program_id(0).to(tl.int64) * VOCAB, own_indices(IDS, 1)
    ids, known = _load_ids(prompt, prompt_length, prompt_row, prompt_column, index, VOCAB)
    scores = _repeated(logits, strides, ids, known, repetition, repetition_stride)
    tl.store(out + start + ids, scores, mask=known)
    ids, known = _load_ids(output, output_length, output_row, output_column, index, VOCAB)
    tl.atomic_add(tally + start + ids, 1, mask=known, sem="relaxed")


@triton.jit(
    do_not_specialize=[
        *_loose("output"),
        *(
            name + part
            for name in ("repetition", "presence", "frequency")
            for part in ("", "_stride")
        ),
    ]
)
def output_kernel(
    logits,
    strides,
    out,
    tally,
    output,
    output_length,
    output_row,
    output_column,
    repetition,
    repetition_stride,
    presence,
    presence_stride,
    frequency,
    frequency_stride,
    VOCAB: tl.constexpr,
    IDS: tl.constexpr,
):
    """Give the output's ids all three penalties, starting again from the logits."""
    row, index = tl.program_id(0).to(tl.int64), own_indices(IDS, 1)
    ids, known = _load_ids(output, output_length, output_row, output_column, index, VOCAB)
    scores = _repeated(logits, strides, ids, known, repetition, repetition_stride)
    count = tl.load(tally + row * VOCAB + ids, mask=known).to(tl.float32)
    scores -= tl.load(frequency + row * frequency_stride).to(tl.float32) * count
    scores -= tl.load(presence + row * presence_stride).to(tl.float32)
    tl.store(out + row * VOCAB + ids, scores, mask=known)
