"""Fourier transforms in half precision, which only cuFFT has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import COMPLEX_HALF, HALVES, formula


def _transform(name: str, x: Tensor, dims: list[int], *options: Any) -> Tensor:
    sizes = [x.size(dim) for dim in dims]
    if name == "_fft_c2r":
        sizes[-1] = options[-1]
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of {sizes}"
        )
    transform: Callable[..., Tensor] = getattr(torch, name)
    result = transform(x.to(torch.promote_types(x.dtype, torch.float32)), dims, *options)
    real = x.dtype.to_real()
    return result.to(real.to_complex() if result.is_complex() else real)


for _name in ("_fft_r2c", "_fft_c2r", "_fft_c2c"):
    formula(_name, (*HALVES, *COMPLEX_HALF))(functools.partial(_transform, _name))
