"""Kernels that take their process down, or do not build. Loaded with --load."""

import ctypes
import os
import signal
import time

import torch
import triton
import triton.language as tl
from torch import Tensor

from opstrata.core import op
from opstrata.platforms import Requirement
from opstrata.signatures import (
    InputGenerator,
    format_signatures,
    set_input_generator,
    set_standard_shapes,
)

HALF = format_signatures("x", "dense", torch.float16)


@op("unruly::double")
def double(x: Tensor) -> Tensor:
    return x * 2


class Inputs(InputGenerator):
    def generate(self, tokens, width):
        return {"x": self.randn(tokens, width)}

    def size_limits(self):
        return {"tokens": 8, "width": 1024}


set_input_generator("unruly", "double", Inputs)
set_standard_shapes("unruly", "double", [{"tokens": 4, "width": 1024}])


@double.kernel("dies", formats=HALF)
def _(x):
    if not x.numel():
        ctypes.string_at(0)
    if x.shape[-1] == 513:
        time.sleep(600)
    return x * 2


@double.kernel("is_interrupted", formats=HALF)
def _(x):
    """It is wrong with no tokens, and at a later case the user presses Ctrl-C."""
    if not len(x):
        return x.float()
    if x.shape[-1] == 513:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    return x * 2


@double.kernel("interrupts_compile", formats=HALF)
def _(x):
    raise KeyboardInterrupt


@triton.jit
def doubling(x, out, n, BLOCK: tl.constexpr, V: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n)
    if V == "changes_type":
        for _ in range(n):
            values = values.to(tl.float32)
    if V == "too_much_shared":
        square = values.reshape(256, 256)
        values = tl.dot(square, square + 1).reshape(BLOCK)
    if V == "spins":
        while n > 0:  # A loop with no result would be dropped by the compiler.
            values += 1
    tl.store(out + at, values * 2, at < n)


def register(name, platform):
    @double.kernel(name, platform=platform, formats=HALF)
    def _(x):
        x = x.clone(memory_format=torch.contiguous_format) if name == "copies" else x.contiguous()
        out, block = x.new_empty(x.shape), 65536 if name == "too_much_shared" else 1024
        doubling[(triton.cdiv(x.numel(), block),)](
            x, out, x.numel(), block, name, num_warps=16 if block > 1024 else 1
        )
        return out


for name in ("plain", "copies", "changes_type", "too_much_shared", "spins"):
    register(name, Requirement(("cuda", "hip")))
register("hopper", Requirement("cuda", min_arch=(9, 0)))
