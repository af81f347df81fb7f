# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The gated activations. A wide row is split among programs, so that one token uses several."""

import triton
import triton.language as tl
from torch import Tensor

from opstrata.kernels._launching import Gpu
from opstrata.kernels._tiles import (
    cdiv,
    inner_sizes,
    load_columns,
    row_offsets,
    row_shares,
    row_tile,
)

_WIDEST = 2048
_SHARES = row_shares("activation")


def launch(gpu: Gpu, x: Tensor, activation: str) -> Tensor:
    width = x.shape[-1] // 2
    out = gpu.empty((*x.shape[:-1], width), x.dtype)
    if not (elements := out.numel()):
        return out
    rows, tile = elements // width, row_tile(_SHARES, x, width, _WIDEST)
    programs = cdiv(rows, tile["ROWS"]) * cdiv(width, tile["BLOCK"])
    gpu.launch(
        gated_kernel,
        (programs,),
        x,
        out,
        rows,
        inner_sizes(x),
        x.stride(),
        activation,
        width,
        **tile,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    x,
    out,
    rows,
    sizes,
    strides,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # Neighbouring programs take neighbouring pieces of a row, so memory is read in order.
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    row = (program // PIECES * ROWS + tl.arange(0, ROWS))[:, None]
    column = (program % PIECES * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (row < rows) & (column < WIDTH)
    x += row_offsets(row, sizes, strides)
    gate = load_columns(x, column, strides[-1], mask)
    up = load_columns(x, column + WIDTH, strides[-1], mask)

    if ACTIVATION == "silu":
        active = gate / (1.0 + tl.exp(-gate))
    elif ACTIVATION == "gelu" and out.dtype.element_ty != tl.float32:
        active = gate * _normal_below(gate)
    elif ACTIVATION == "gelu":
        active = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    else:
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the constant is 2 sqrt(2 / pi).
        twice_u = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
        active = gate / (1.0 + tl.exp(-twice_u))
    tl.store(out + row * WIDTH + column, active * up, mask=mask)


@triton.jit
def _normal_below(x):
    """The normal distribution's function, to 1e-7, in fewer instructions than `tl.erf`.

    In half precision, memory would not hide those. The polynomial is a minimax fit to log2 of the
    tail, weighted by the tail. It falls all the way, so a large `x` needs no clamp.
    """
    distance = tl.abs(x)
    exponent = -2.83505475e-6 * distance + 3.93791144e-5
    exponent = exponent * distance - 1.86185828e-4
    exponent = exponent * distance - 1.36925411e-4
    exponent = exponent * distance + 7.06340877e-3
    exponent = exponent * distance - 5.24961723e-2
    exponent = exponent * distance - 4.59208198e-1
    exponent = exponent * distance - 1.15110521
    tail = tl.exp2(exponent * distance - 1.0)
    return tl.where(x > 0, 1.0 - tail, tail)
