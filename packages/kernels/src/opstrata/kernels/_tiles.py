# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""What the Triton kernels share: how rows map to programs, and where a strided row starts.

Triton compiles a kernel again when an integer argument becomes 1 or a multiple of 16, or stops
being so. That is wanted for strides, which decide the width of a load. Every integer that follows
the token count is therefore named in `do_not_specialize`, or goes through `inner_sizes`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launch_settings import Table
from opstrata.platforms import Platform, get_platform

_MOST_WARPS = 16  # 1024 threads on AMD
_LOOP_BLOCK = 8192


def cdiv(size: int, block: int) -> int:
    """Triton's own is wrapped for use inside kernels, which makes it slow on the host."""
    return (size + block - 1) // block


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


class RowShare(NamedTuple):
    """The least number of elements that a program takes, and how many each of its warps does."""

    least_tile: int
    per_warp: int


def row_shares(name: str, **rows: RowShare) -> Table[RowShare]:
    """As a rule 16 elements for each thread of four warps, or 8 on AMD: 128 bits or more."""
    others = [RowShare(1024, 256), RowShare(2048, 256), RowShare(4096, 512), RowShare(4096, 1024)]
    return Table(name, RowShare(2048, 512), others, **rows)


def row_tile(shares: Table[RowShare], like: Tensor, width: int, widest: int) -> Mapping[str, int]:
    """Launch settings for a [ROWS, BLOCK] tile, in which short rows share a program.

    A row of more than `widest` elements takes several blocks.
    """
    share = shares.row(get_platform(like.device))
    block = power_of_two(width) if width <= widest else min(widest, _LOOP_BLOCK)
    rows = max(share.least_tile // block, 1)
    warps = min(rows * block // share.per_warp, _MOST_WARPS)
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
