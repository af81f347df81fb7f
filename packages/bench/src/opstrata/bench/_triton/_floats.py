"""The float types that numpy lacks, converted as a GPU converts them.

The interpreter holds bfloat16 as uint16 and fp8 as uint8. Types go by Triton's names.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

_FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_VALUES = {
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in _FP8.items()
}
_NATIVE = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}
EMULATED = frozenset({"bf16", *_FP8})


def decode(data: Array, name: str) -> Array:
    """Numbers that numpy can compute with."""
    if name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _VALUES[name][data] if name in _VALUES else data


def encode(values: Array, name: str, *, toward_zero: bool = False) -> Array:
    """Round to nearest even, or toward zero. fp8 saturates, as PTX's `cvt.satfinite` does."""
    if name in _NATIVE:
        rounded = values.astype(_NATIVE[name])
        if toward_zero:
            away = np.abs(rounded) > np.abs(values)
            rounded = np.where(away, np.nextafter(rounded, np.zeros_like(rounded)), rounded)
        return rounded
    values = values.astype(np.float32)
    if name == "bf16":
        bits = values.view(np.uint32)
        bits = bits if toward_zero else bits + 0x7FFF + ((bits >> 16) & 1)
        return np.where(np.isnan(values), 0x7FFF, bits >> 16).astype(np.uint16)
    steps, middles = _steps(name)
    size = np.abs(values)
    if toward_zero:
        codes = np.searchsorted(steps, size, side="right") - 1
    else:
        codes = np.searchsorted(middles, size)
        codes += (size == middles[np.minimum(codes, len(middles) - 1)]) & (codes & 1)
    negative, nan = np.signbit(values), 0x7F
    if np.isnan(_VALUES[name][0x80]):  # AMD's types spend the code of -0 on NaN.
        negative, nan = negative & (codes > 0), 0x80
    return np.where(np.isnan(values), nan, codes | (negative << 7)).astype(np.uint8)


@functools.cache
def _steps(name: str) -> tuple[Array, Array]:
    positive = _VALUES[name][:128]
    steps = positive[np.isfinite(positive)]
    return steps, (steps[:-1] + steps[1:]) / 2
