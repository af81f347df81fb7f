"""Find a stride bug in a Triton kernel, with no GPU: `python examples/stride_bug.py`.

The kernel takes each row to start `width` elements after the one before. That holds for `randn`
inputs, so the usual test passes. It fails in a model, where the input is one slice of a fused
projection and the rows are further apart.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.bench import verify
from opstrata.core import op
from opstrata.platforms import Requirement


# 1. The op is its reference: plain torch code that says what is right.
@op("example::l2_norm")
def l2_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


@triton.jit
def l2_norm_kernel(x, out, row_stride, column_stride, width, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns * column_stride, inside, other=0).to(tl.float32)
    tl.store(out + row * width + columns, values * tl.rsqrt(tl.sum(values * values) + eps), inside)


def launch(x: Tensor, eps: float, row_stride: int, column_stride: int) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    block = triton.next_power_of_2(width)
    l2_norm_kernel[(len(x),)](x, out, row_stride, column_stride, width, eps, block)
    return out


def is_matrix(x: Tensor, eps: float) -> bool:
    return x.ndim == 2


# 2. Two kernels for it. The first assumes its strides, and the second asks for them.
@l2_norm.kernel("assumes", platform=Requirement("cuda"), when=is_matrix)
def assumes(x: Tensor, eps: float) -> Tensor:
    return launch(x, eps, x.shape[1], 1)


@l2_norm.kernel("asks", platform=Requirement("cuda"), when=is_matrix)
def asks(x: Tensor, eps: float) -> Tensor:
    return launch(x, eps, *x.stride())


# 3. One ordinary call is all that the verifier needs. It derives the hard ones.
if __name__ == "__main__":
    example = (torch.randn(4, 128, dtype=torch.bfloat16),)
    for kernel in ("assumes", "asks"):
        print(verify(l2_norm, kernel, example=example), end="\n\n")
