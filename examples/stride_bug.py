"""Find a stride bug in a Triton kernel, with no GPU: `python examples/stride_bug.py`.

The first launcher takes each row to start `width` elements after the one before. That holds for
`randn` inputs, so the usual test passes. It fails in a model, where the input is one slice of a
fused projection and the rows are further apart.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.verify import verify


@triton.jit
def l2_norm_kernel(x, out, row_stride, column_stride, width, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns * column_stride, inside, other=0).to(tl.float32)
    tl.store(out + row * width + columns, values * tl.rsqrt(tl.sum(values * values) + eps), inside)


def launch(x: Tensor, eps: float, row_stride: int, column_stride: int) -> Tensor:
    out, (rows, width) = x.new_empty(x.shape), x.shape
    block = triton.next_power_of_2(width)
    with torch.cuda.device(x.device):
        l2_norm_kernel[(rows,)](x, out, row_stride, column_stride, width, eps, block)
    return out


# 1. Two launchers. The first assumes its strides, and the second asks for them.
def assumes(x: Tensor, eps: float = 1e-6) -> Tensor:
    return launch(x, eps, x.shape[1], 1)


def asks(x: Tensor, eps: float = 1e-6) -> Tensor:
    return launch(x, eps, *x.stride())


# 2. Plain torch code that says what is right.
def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


# 3. One ordinary call is all that the verifier needs. It derives the hard ones.
if __name__ == "__main__":
    example = (torch.randn(4, 128, dtype=torch.bfloat16),)
    for launcher in (assumes, asks):
        print(verify(launcher, example=example, reference=l2_norm), end="\n\n")
