"""Fourier transforms in half precision, which only cuFFT has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import COMPLEX_HALF, HALVES, formula


def _transform(name: str, x: Tensor, dims: list[int], *options: Any) -> Tensor:
    transform: Callable[..., Tensor] = getattr(torch, name)
    result = transform(x.to(torch.promote_types(x.dtype, torch.float32)), dims, *options)
    if x.dtype == torch.bfloat16:  # torch promotes it.
        return result
    signal = x if result.is_complex() else result
    sizes = [signal.size(dim) for dim in dims]
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}"
        )
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


for _name in ("_fft_r2c", "_fft_c2r", "_fft_c2c"):
    formula(_name, (*HALVES, *COMPLEX_HALF))(functools.partial(_transform, _name))
