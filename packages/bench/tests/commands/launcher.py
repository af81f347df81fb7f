"""A plain launcher with its reference and its example, as a command line names them."""

import time

import torch
import triton
import triton.language as tl
from triton.compiler import compiler


@triton.jit
def scale_kernel(x, out, row_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns, columns < width, other=0)
    tl.store(out + row * width + columns, 2 * values, columns < width)


def scale(x):
    out, width = x.new_empty(x.shape), x.shape[1]
    scale_kernel[(len(x),)](x, out, x.stride(0), width, triton.next_power_of_2(width))
    return out


def scale_compiling_slowly(x):
    """One size spends longer in Triton's compiler than the test's time limit."""
    real = compiler.get_cache_key

    def slow(*args, **kwargs):
        time.sleep(3)
        return real(*args, **kwargs)

    compiler.get_cache_key = slow if x.shape[1] == 1025 else real
    try:
        return scale(x.contiguous())
    finally:
        compiler.get_cache_key = real


def scale_by_metadata(x):
    raise ValueError("attn_metadata is missing")


def scale_after_reading(x):
    return scale(x) if x.sum().item() else x


def twice(x):
    return x * 2


def example():
    return (torch.randn(4, 64),)


def is_narrow(x):
    return x.shape[1] < 100


def raises_if_wide(x):
    if x.shape[1] > 1000:
        raise ValueError("too wide")
    return True
