# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What the Triton kernels share: how rows map to programs, and where a strided row starts.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16, or stops
being so. That is wanted for strides, which decide the width of a load. Every integer that follows
the token count is therefore named in `do_not_specialize`, or goes through `inner_sizes`.
"""

import functools
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from opstrata.platforms import Platform

# 16 elements for each thread of four 32-wide warps, or 8 for AMD's 64-wide ones: 128 bits or more.
_LEAST_TILE = 2048
_ELEMENTS_PER_WARP = 512
_MOST_WARPS = 16  # 1024 threads on AMD
_LOOP_BLOCK = 8192


def cdiv(size: int, block: int) -> int:
    """Triton's own is wrapped for use inside kernels, which makes it slow on the host."""
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


@functools.lru_cache(maxsize=1024)
def row_tile(width: int, widest: int) -> Mapping[str, int]:
    """Launch settings for a [ROWS, BLOCK] tile, in which short rows share a program.

    A row of more than `widest` elements takes several blocks.
    """
    block = power_of_two(width) if width <= widest else min(widest, _LOOP_BLOCK)
    rows = max(_LEAST_TILE // block, 1)
    warps = min(rows * block // _ELEMENTS_PER_WARP, _MOST_WARPS)
    return {"ROWS": rows, "BLOCK": block, "num_warps": warps}


def multiprocessors(platform: Platform) -> int:
    """How many there are to fill; a data-centre GPU's order of magnitude where it is not known."""
    return platform.multiprocessors or 128


def inner_sizes(tensor: Tensor) -> tuple[int, ...]:
    """The sizes between the first and the last, as `row_offsets` takes them.

    `do_not_specialize` does not reach inside a tuple, so each goes as the odd number 2n + 1.
    """
    return () if tensor.dim() < 3 else tuple(2 * size + 1 for size in tensor.shape[1:-1])


@triton.jit
def own_indices(COUNT: tl.constexpr, AXIS: tl.constexpr = 0):
    """This program's COUNT consecutive indices, in 64 bits."""
    return tl.program_id(AXIS).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def row_offsets(row, sizes, strides):
    """Where each row starts in a `[..., width]` tensor of any rank and strides."""
    offset = row * 0
    for dim in tl.static_range(len(sizes), 0, -1):
        size = sizes[dim - 1] // 2
        offset += (row % size) * strides[dim]
        row = row // size
    return offset + row * strides[0]


@triton.jit
def load_columns(starts, column, stride, mask, other=0.0):
    """Those columns of the rows that begin at `starts`, as float32."""
    return tl.load(starts + column.to(tl.int64) * stride, mask=mask, other=other).to(tl.float32)


@triton.jit
def safe_shift(peak):
    """What an online softmax subtracts: the peak so far, or 0 while that is still -inf."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def divide(values, divisor):
    """`values / divisor`, rounded as IEEE does, with one division for each element of `divisor`.

    Half-precision values often land on a tie between two fp8 values, where a product with the
    reciprocal would round the other way. Adding its remainder once makes it exact (Markstein).
    """
    reciprocal = tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)
    quotient = values * reciprocal
    refined = tl.fma(tl.fma(-quotient, divisor, values), reciprocal, quotient)
    return tl.where(refined == refined, refined, quotient)


@triton.jit
def ordered_bits(values):
    """Unsigned integers in the order of these float32 values, with one integer for both zeros."""
    bits = tl.where(values == 0, 0.0, values).to(tl.uint32, bitcast=True)
    return tl.where(bits >> 31 == 1, ~bits, bits | 0x80000000)
