# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What both attention kernels share: the joining of splits, the precision and the soft cap.

A split leaves three things for each query head: its greatest score, the total of its weights, and
the weighted sum of its values. Where one split has all the keys it writes the result itself, and
leaves only the total `FINISHED`.
"""

import triton
import triton.language as tl

from opstrata.kernels._tiles import safe_shift
from opstrata.platforms import Platform

MOST_SPLITS = 128
SPLITS_PER_STEP = 16
FINISHED = tl.constexpr(-1.0)


def precision_of(itemsize: int, block: int, platform: Platform) -> str:
    """Three tf32 passes reach float32's accuracy, while there are registers for them. AMD's matrix
    cores take float32 as it is."""
    return "tf32x3" if itemsize == 4 and block <= 128 and platform.is_cuda() else "ieee"


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    sums,
    statistics,
    out,
    splits,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    STEP: tl.constexpr,
):
    head = tl.program_id(0).to(tl.int64)
    statistics += head * splits * 2
    sums += head * splits * SIZE
    if tl.load(statistics + 1) == FINISHED:
        return
    every = tl.arange(0, MOST_SPLITS)
    peaks = tl.load(statistics + 2 * every, mask=every < splits, other=-float("inf"))
    shift = safe_shift(tl.max(peaks))

    feature = tl.arange(0, BLOCK)[None, :]
    totals, weighted = tl.zeros((STEP, 1), tl.float32), tl.zeros((STEP, BLOCK), tl.float32)
    for start in range(0, splits, STEP):
        split = start + tl.arange(0, STEP)[:, None]
        peak = tl.load(statistics + 2 * split, mask=split < splits, other=-float("inf"))
        total = tl.load(statistics + 2 * split + 1, mask=split < splits, other=0.0)
        part = tl.load(
            sums + split * SIZE + feature, mask=(total != 0) & (feature < SIZE), other=0.0
        )
        fade = tl.exp(peak - shift)
        totals += total * fade
        weighted += part * fade
    whole = tl.sum(totals)
    result = tl.sum(weighted, axis=0, keep_dims=True) / tl.where(whole == 0, 1.0, whole)
    tl.store(out + head * SIZE + feature, result, mask=feature < SIZE)


@triton.jit
def tanh(x):
    """To float32's accuracy on every target. Near 0, where 1 - exp cancels, it is a Padé form."""
    square, decay = x * x, tl.exp(-2.0 * tl.abs(x))
    small = square < 0.5
    above = tl.where(
        small, x * (945.0 + square * (105.0 + square)), tl.where(x < 0, decay - 1.0, 1.0 - decay)
    )
    return above / tl.where(small, 945.0 + square * (420.0 + 15.0 * square), 1.0 + decay)


@triton.jit
def flushing_exp(x):
    """`tl.exp` spends three more instructions on results below 1e-38, which no softmax needs."""
    return tl.exp2(x * 1.4426950408889634)
