"""Compare results with what is expected of them, in the ways that need no replay."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._lookup import dtype_name
from opstrata.bench._verify._subject import Fault
from opstrata.bench._verify._tape import unit
from opstrata.bench._verify._tensors import (
    bits,
    first_index,
    is_number_type,
)

Results = Mapping[str, Any]

# Keeping intermediates in the narrow dtype may cost this many roundings of a row's largest value.
NARROW_ROUNDINGS = 6


def mismatch(results: Results, expected: Results, source: str) -> Fault | None:
    """The first difference in structure, shape, dtype or device."""
    if list(results) != list(expected):
        got, wanted = (", ".join(each) or "nothing" for each in (results, expected))
        return Fault("wrong shape", f"it yields {got}, and {source} yields {wanted}")
    for name, want in expected.items():
        got = results[name]
        if not isinstance(want, Tensor) or not isinstance(got, Tensor):
            numbers = isinstance(want, float) and isinstance(got, float)
            if type(got) is not type(want) or not (
                got == want or (numbers and math.isclose(got, want, rel_tol=1e-4))
            ):
                return Fault(
                    "wrong values", f"{name} is {got!r:.60}, and {source} has {want!r:.60}"
                )
        elif got.shape != want.shape:
            shapes = f"{list(got.shape)}, and {source} has {list(want.shape)}"
            return Fault("wrong shape", f"{name} has shape {shapes}")
        elif got.dtype != want.dtype:
            dtypes = f"{dtype_name(got.dtype)}, and {source} has {dtype_name(want.dtype)}"
            return Fault("wrong dtype", f"{name} is {dtypes}")
        elif got.device != want.device and not want.is_meta:
            return Fault("wrong device", f"{name} is on {got.device}, and not on {want.device}")
    return None


def ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at these magnitudes."""
    limits = torch.finfo(dtype)
    # torch.finfo gives this type's eps as if it had one more bit than it has.
    eps = 0.25 if dtype == torch.float8_e5m2fnuz else limits.eps
    return size.clamp(limits.tiny, limits.max).log2().floor().exp2() * eps


def rough_excess(got: Tensor, native: Tensor) -> tuple[Tensor, Tensor]:
    """Each error as a multiple of a bound that needs no replay, and that bound."""
    if not is_plain(native.dtype) and not native.is_complex():
        got, native = bits(got), bits(native)
    if native.is_complex():
        got, native = torch.view_as_real(got), torch.view_as_real(native)
    if not native.is_floating_point():
        return (got != native) * 2.0, torch.zeros((), device=got.device).expand(got.shape)
    wide = torch.promote_types(
        torch.float32, torch.float16 if native.itemsize < 4 else native.dtype
    )
    value, wanted = got.to(wide), native.to(wide)
    size = wanted.nan_to_num(0, 0, 0).abs_()
    if native.itemsize == 1:
        bound = ulp(size, native.dtype)
    else:
        relative = max(NARROW_ROUNDINGS * unit(native.dtype), 2.0**-13)
        largest = size.amax(-1, keepdim=True).maximum(size.mean())
        bound = (relative * largest + ulp(largest, native.dtype)).expand(got.shape)
    return distance(value, wanted) / bound, bound


def roughly(
    name: str, got: Tensor, native: Tensor, poison: int | None = None, mask: Tensor | None = None
) -> Fault | None:
    if not got.numel():
        return None
    excess, bound = rough_excess(got, native)
    bad = excess > 1 if mask is None else (excess > 1) & mask
    if native.is_complex():
        got, native = torch.view_as_real(got), torch.view_as_real(native)
    elif not is_plain(native.dtype):
        got, native = bits(got), bits(native)
    return first_wrong(name, got, native, bound, bad, poison) if bad.any() else None


def is_plain(dtype: torch.dtype) -> bool:
    return is_number_type(dtype) or not (dtype.is_floating_point or dtype.is_complex)


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between equal infinities and between NaNs, and infinite between NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def first_wrong(
    name: str, got: Tensor, expected: Tensor, bound: Tensor, bad: Tensor, poison: int | None
) -> Fault:
    at = first_index(bad)
    count = f"{int(bad.sum())} of {bad.numel()} elements"
    if poison is not None and bool((got[at].reshape(1).view(torch.uint8) == poison).all()):
        return Fault("unwritten output", f"{name}{list(at)} was never written ({count} are wrong)")
    within = f" ± {float(bound[at]):.2g}" if 0 < float(bound[at]) < math.inf else ""
    return Fault(
        "wrong values",
        f"{name}{list(at)} is {float(got[at]):.7g}, and should be {float(expected[at]):.7g}"
        f"{within} ({count} are wrong)",
    )
