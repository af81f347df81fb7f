"""Compare results with what is expected of them, in the ways that need no replay."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opstrata.core.internal import breaches
from opstrata.harness.tensors import Results, bits, first_index, is_number_type
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._oracle.noise import unit

# Keeping intermediates in the narrow dtype may cost this many roundings of a row's largest value.
NARROW_ROUNDINGS = 6
# A rough comparison allows at least this share of a row's largest value.
LEAST_ROUGH_ERROR = 2.0**-13


@dataclass(frozen=True)
class Criteria:
    """How to look at one call's results.

    Attributes:
        is_ordinary: Whether the inputs round independently, so that the errors' statistics count.
        judged: By result, the elements to look at. None means all.
        poison: The byte that fresh memory held, by which an unwritten element is known.
        allows_tf32: Whether matrix products may cut float32 operands to tf32.
    """

    is_ordinary: bool = True
    judged: Mapping[str, Tensor] | None = None
    poison: int | None = None
    allows_tf32: bool = False

    def among_judged(self, name: str, elements: Tensor) -> Tensor:
        return elements if self.judged is None else elements & self.judged[name]


def as_fault(breach: breaches.Breach, name: str | None = None) -> Fault:
    """A breach of the contract, by the result `name` if it is about one."""
    where = "" if name is None else f"for {name}, "
    return Fault(Kind(breach.rule), f"{where}it {breach.message}")


def mismatch(results: Results, expected: Results, source: str) -> Fault | None:
    """The first difference in structure, shape, dtype or device, or in what is not a tensor."""
    if list(results) != list(expected):
        got, wanted = (", ".join(each) or "nothing" for each in (results, expected))
        return Fault(Kind.WRONG_SHAPE, f"it yields {got}, and {source} yields {wanted}")
    for name, wanted in expected.items():
        got = results[name]
        if isinstance(got, Tensor) and isinstance(wanted, Tensor):
            for breach in breaches.differences(got, wanted, source):
                return as_fault(breach, name)
        elif not _is_same_value(got, wanted):
            message = f"{name} is {got!r:.60}, and {source} has {wanted!r:.60}"
            return Fault(Kind.WRONG_VALUES, message)
    return None


def _is_same_value(got: Any, wanted: Any) -> bool:
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, float):
        return math.isclose(got, wanted, rel_tol=1e-4) or (math.isnan(got) and math.isnan(wanted))
    return bool(got == wanted)


def holds_values(results: Results) -> bool:
    """Whether there is anything in them but None, NaN and tensors with no elements."""
    for value in results.values():
        if isinstance(value, Tensor) and is_number_type(value.dtype):
            if not value.float().isnan().all():
                return True
        elif value is not None and (not isinstance(value, Tensor) or value.numel()):
            return True
    return False


def ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at these magnitudes."""
    limits = torch.finfo(dtype)
    # torch.finfo gives this type's eps as if it had one more bit than it has.
    eps = 0.25 if dtype == torch.float8_e5m2fnuz else limits.eps
    return size.clamp(limits.tiny, limits.max).log2().floor().exp2() * eps


def rough_excess(
    got: Tensor, wanted: Tensor, least_error: float = LEAST_ROUGH_ERROR
) -> tuple[Tensor, Tensor]:
    """Each error as a multiple of a bound that needs no replay, and that bound."""
    got, wanted = _as_numbers(got), _as_numbers(wanted)
    dtype = wanted.dtype
    if not dtype.is_floating_point:  # Integers must be equal, and any excess above 1 fails.
        excess = 2.0 * (got != wanted).float()
        return excess, torch.zeros((), device=got.device).expand(got.shape)
    working = torch.float64 if dtype == torch.float64 else torch.float32
    got, wanted = got.to(working), wanted.to(working)
    size = wanted.nan_to_num(0, 0, 0).abs_()
    if dtype.itemsize == 1:
        bound = ulp(size, dtype)
    else:
        relative = max(NARROW_ROUNDINGS * unit(dtype), least_error)
        largest = size.amax(-1, keepdim=True).maximum(size.mean())
        bound = (relative * largest + ulp(largest, dtype)).expand(got.shape)
    return distance(got, wanted) / bound, bound


def roughly(
    name: str,
    got: Tensor,
    wanted: Tensor,
    criteria: Criteria,
    least_error: float = LEAST_ROUGH_ERROR,
) -> Fault | None:
    """The first element that is over the bound of `rough_excess`."""
    if not got.numel():
        return None
    excess, bound = rough_excess(got, wanted, least_error)
    bad = excess > 1 if wanted.is_complex() else criteria.among_judged(name, excess > 1)
    if not bad.any():
        return None
    return first_wrong(name, _as_numbers(got), _as_numbers(wanted), bound, bad, criteria)


def _as_numbers(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor if is_plain(tensor.dtype) else bits(tensor)


def is_plain(dtype: torch.dtype) -> bool:
    """Whether each element is one real number, which a replay can compute."""
    return is_number_type(dtype) or not (dtype.is_floating_point or dtype.is_complex)


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between equal infinities and between NaNs, and infinite between NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def first_wrong(
    name: str, got: Tensor, wanted: Tensor, bound: Tensor, bad: Tensor, criteria: Criteria
) -> Fault:
    """The fault at the first of the `bad` elements."""
    at = first_index(bad)
    count = f"({int(bad.sum())} of {bad.numel()} elements are wrong)"
    element_bytes = got[at].reshape(1).view(torch.uint8)
    if criteria.poison is not None and bool((element_bytes == criteria.poison).all()):
        message = f"{name}{list(at)} was never written {count}"
        return Fault(Kind.UNWRITTEN_OUTPUT, message, element=(name, at))
    digits = ".7g" if got.is_floating_point() else ".0f"
    should_be = f"{float(wanted[at]):{digits}}"
    if 0 < float(bound[at]) < math.inf:
        should_be += f" ± {float(bound[at]):.2g}"
    message = f"{name}{list(at)} is {float(got[at]):{digits}}, and should be {should_be} {count}"
    return Fault(Kind.WRONG_VALUES, message, element=(name, at))
