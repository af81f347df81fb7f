"""How far from its exact values one output of a correct kernel may be."""

import math

import torch
from torch import Tensor

from opstrata.bench._verify._compare import NARROW_ROUNDINGS, distance, first_wrong, ulp
from opstrata.bench._verify._subject import Fault
from opstrata.bench._verify._tape import unit
from opstrata.bench._verify._tensors import (
    first_index,
)

# Noise is injected at this multiple of each rounding, and the widest swing seen is the bound.
GAIN = 4.0
_MAX_RMS_RATIO = 2.0
_MAX_BIAS_ULP = 0.15


class Output:
    """`widen` takes each noisy replay: one in which each op rounds as in the reference, and one in
    which each rounds to the narrow dtype `everywhere`, whose swing counts only up to a cap.

    `truncates` says that the hardware itself rounds toward zero, so that a bias is no fault.
    """

    def __init__(
        self, name: str, native: Tensor, exact: Tensor, work: torch.dtype, truncates: bool
    ) -> None:
        self._truncates = truncates
        self.name, self.native, self._dtype = name, native, native.dtype
        self._is_float = native.is_floating_point()
        self._exact = self._comparable(exact)
        self._swing = {everywhere: torch.zeros_like(self._exact) for everywhere in (False, True)}
        self._squares = {everywhere: torch.zeros_like(self._exact) for everywhere in (False, True)}
        self._count = 0
        self._is_selection = native.dtype in (torch.int32, torch.int64) and native.ndim > 1
        if not self._is_float or not native.numel():
            return
        self._infinite = exact.isinf()
        magnitude = self._exact.abs().nan_to_num_(0)
        size = magnitude.where(magnitude <= torch.finfo(self._dtype).max, 0)
        rms = size.square().mean(-1, keepdim=True).sqrt()
        self._scale = size + rms
        self._ulp = ulp(magnitude, self._dtype)
        wide = unit(self._dtype if self._dtype == torch.float64 else torch.float32)
        self._slack = wide * (16 * size + 8 * rms)
        if self._dtype.itemsize > 1 and self._dtype != torch.float16:
            self._slack += torch.finfo(self._dtype).tiny  # GPUs may flush subnormal results.
        largest = size.amax(-1, keepdim=True).maximum(size.square().mean().sqrt())
        self._cap = NARROW_ROUNDINGS * min(unit(self._dtype), unit(work)) * largest

    def widen(self, noisy: Tensor, everywhere: bool) -> None:
        noisy = self._comparable(noisy)
        if self._is_selection:
            self._is_selection = not (_repeats(noisy) | (noisy < 0)).any()
        swing = distance(noisy, self._exact)
        self._swing[everywhere] = self._swing[everywhere].maximum(swing)
        self._squares[everywhere] += swing.square()
        self._count += not everywhere

    def judge(
        self, got: Tensor, ordinary: bool, mask: Tensor | None, poison: int | None
    ) -> Fault | None:
        if not got.numel():
            return None
        value, native, exact = self._comparable(got), self._comparable(self.native), self._exact
        if not self._is_float:
            # An index that noise moves by more than one is a tie, which may fall any way.
            bound = self._swing[False].masked_fill(self._swing[False] > 1, math.inf)
            bad = ((value - exact).abs() > bound) & (got != self.native)
            if not self._count:
                bad = got != self.native
            elif self._is_selection:  # However ties fall, none is chosen twice.
                bad |= (_repeats(value) | (value < 0)) & (self._swing[False] > 0)
            bad = bad if mask is None else bad & mask
            return first_wrong(self.name, got, exact, bound, bad, poison) if bad.any() else None
        narrow = self._swing[True].minimum(self._cap)
        bound = self._ulp / 2 + self._slack + self._swing[False].maximum(narrow)
        bound = bound.where(~self._infinite & ~exact.isnan(), 0)
        error, own_error = distance(value, exact), distance(native, exact)
        bad = (error > bound) | (value.isnan() & ~exact.isnan())
        # Where the reference itself overflows or underflows, either answer will do.
        astray = (own_error > bound) | (native.isnan() != exact.isnan())
        between = error.maximum(distance(value, native)) <= own_error + bound
        bad &= ~(astray & ((between & ~value.isnan()) | _lost(self.native) | exact.isnan()))
        good = ~astray & exact.isfinite() & ~_lost(got) & ~_lost(self.native)
        if mask is not None:
            bad, good = bad & mask, good & mask
        if bad.any():
            shown = exact.where(~self._infinite, exact * math.inf)
            return first_wrong(self.name, got, shown, bound, bad, poison)
        if ordinary and self._count and good.sum() >= 64:
            bias = None if self._truncates else self._biased(value, native, good)
            return bias or self._imprecise(error, own_error, good)
        return None

    def _comparable(self, values: Tensor) -> Tensor:
        """As float64, with all that overflows the dtype at the first step past its range."""
        values = values.detach().double()
        if self._is_float and self._dtype.itemsize > 1:
            limit = 2.0 ** min(math.frexp(torch.finfo(self._dtype).max)[1], 500)
            return values.clamp(-limit, limit)
        return values

    def _deviation(self, everywhere: bool) -> Tensor:
        return (self._squares[everywhere] / self._count).sqrt() / GAIN

    def _imprecise(self, error: Tensor, own_error: Tensor, good: Tensor) -> Fault | None:
        noise = self._deviation(False).maximum(self._deviation(True).minimum(self._cap))
        expected = noise.square() + self._ulp.square() / 12 + (self._slack / 4).square()
        weight = (self._scale + self._ulp).reciprocal().square()
        actual, allowed, own = (
            float((squares * weight)[good].clamp(max=1).sum())
            for squares in (error.square(), expected, own_error.square())
        )
        ratio = math.sqrt(actual / max(allowed, own, 1e-300))
        if ratio <= _MAX_RMS_RATIO:
            return None
        worst = (error.square() / expected).where(good, 0)
        at = first_index(worst > _MAX_RMS_RATIO**2)
        return Fault(
            "imprecise",
            f"the errors of {self.name} are {ratio:.1f} times what rounding explains, first at "
            f"{self.name}{list(at)}, which is {float(error[at]):.3g} from "
            f"{float(self._exact[at]):.6g}",
        )

    def _biased(self, value: Tensor, native: Tensor, good: Tensor) -> Fault | None:
        spacing = self._ulp + self._deviation(False)
        nearest = self._exact.to(self._dtype).double()
        # Values that agree, as in a constant row, err together and prove nothing.
        if self._exact[good][:4096].unique().numel() < 64:
            return None
        for direction, words in (
            (self._exact.sign(), ("away from zero", "toward zero")),
            (1, ("upward", "downward")),
        ):
            error, own = (
                ((v - self._exact) * direction / spacing).where(good, 0).clamp(-2, 2)
                for v in (value, native)
            )
            bias = float(error.sum() / good.sum())
            if min(abs(bias), abs(bias - float(own.sum() / good.sum()))) < _MAX_BIAS_ULP:
                continue
            # A row shares its statistics' errors, so rows are the samples, unless no value at
            # all errs the other way.
            rows = error.reshape(-1, error.shape[-1] if error.ndim > 1 else 1).mean(-1)
            significant = len(rows) >= 24 and abs(rows.mean()) > 6 * rows.std() / len(rows) ** 0.5
            along = (error * math.copysign(1, bias))[good]
            if significant or ((along > -0.02) & (along < 1.02)).double().mean() > 0.99:
                at = first_index(good & (value != nearest))
                return Fault(
                    "biased rounding",
                    f"{self.name} errs {words[bias < 0]} by {abs(bias):.2f} ulp on average; "
                    f"{self.name}{list(at)} is {float(value[at]):.9g}, and the value nearest to "
                    f"{float(self._exact[at]):.9g} is {float(nearest[at]):.9g}",
                )
        return None


def _repeats(values: Tensor) -> Tensor:
    """Marks each element that equals an earlier one of its row."""
    ordered, order = values.sort(stable=True)
    again = torch.zeros_like(values, dtype=torch.bool)
    return again.scatter_(-1, order[..., 1:], ordered[..., 1:] == ordered[..., :-1])


def _lost(values: Tensor) -> Tensor:
    return ~values.double().isfinite()
