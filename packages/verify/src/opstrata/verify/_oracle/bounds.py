"""How far from its exact values one output of a right kernel may be.

A float's bound is half an ulp, plus some slack for the arithmetic, plus its swing. The swing of an
element is the furthest that replays with rounding noise have moved it from its exact value.
"""

import math

import torch
from torch import Tensor

from opstrata.harness.tensors import first_index
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._oracle.compare import NARROW_ROUNDINGS, Criteria, distance, first_wrong, ulp
from opstrata.verify._oracle.noise import GAIN, unit

_MAX_RMS_RATIO = 2.0
_MAX_BIAS_ULP = 0.15
_FEWEST_FOR_STATISTICS = 64


class _Swings:
    """How far one family of noisy replays has strayed from the exact values, at each element."""

    def __init__(self, exact: Tensor) -> None:
        self.count = 0
        self.widest = exact.new_zeros(()).expand(exact.shape)
        self._squares = self.widest

    def add(self, swing: Tensor) -> None:
        self.count += 1
        self.widest = self.widest.maximum(swing)
        self._squares = self._squares + swing.square()

    @property
    def deviation(self) -> Tensor:
        """Of real roundings, which are smaller than the noise."""
        return (self._squares / max(self.count, 1)).sqrt() / GAIN


class IntegerBounds:
    """The bounds of an output of integers or booleans. `native` is the reference's own."""

    def __init__(self, name: str, native: Tensor, exact: Tensor) -> None:
        self.name, self.native = name, native
        self._exact = exact.double()
        self._swings = _Swings(self._exact)
        # Such as the indices of a top-k, where however ties fall none is chosen twice.
        self._is_selection = native.dtype in (torch.int32, torch.int64) and native.ndim > 1

    def widen(self, noisy: Tensor, everywhere: bool) -> None:
        noisy = noisy.double()
        if self._is_selection and _is_repeated_or_negative(noisy).any():
            self._is_selection = False
        if not everywhere:
            self._swings.add(distance(noisy, self._exact))

    def judge(self, got: Tensor, criteria: Criteria) -> Fault | None:
        swing, value = self._swings.widest, got.double()
        # An index that noise moves by more than one is a tie, which may fall any way.
        bound = swing.masked_fill(swing > 1, math.inf)
        bad = got != self.native
        if self._swings.count:
            bad &= (value - self._exact).abs() > bound
            if self._is_selection:
                bad |= _is_repeated_or_negative(value) & (swing > 0)
        bad = criteria.among_judged(self.name, bad)
        return first_wrong(self.name, got, self._exact, bound, bad, criteria) if bad.any() else None


class FloatBounds:
    """The bounds of an output of floats, and the tests of its errors' size and bias.

    Args:
        name: The output's path.
        native: The reference's own values.
        exact: Those of the float64 replay.
        narrow: The dtype in which a kernel may keep its intermediates.
        truncates: Whether the hardware itself rounds toward zero, so that a bias is no fault.
    """

    def __init__(
        self, name: str, native: Tensor, exact: Tensor, narrow: torch.dtype, truncates: bool
    ) -> None:
        self.name, self.native = name, native
        self._dtype, self._truncates = native.dtype, truncates
        self._exact, self._is_infinite = self._comparable(exact), exact.isinf()
        # In one family of replays each op rounds as in the reference. In the other each rounds to
        # the narrow dtype, and that one counts only up to a cap.
        self._as_written, self._all_narrow = _Swings(self._exact), _Swings(self._exact)

        magnitude = self._exact.abs().nan_to_num_(0)
        size = magnitude.where(magnitude <= torch.finfo(self._dtype).max, 0)
        row_rms = size.square().mean(-1, keepdim=True).sqrt()
        self._scale = size + row_rms
        self._ulp = ulp(magnitude, self._dtype)
        arithmetic = torch.float64 if self._dtype == torch.float64 else torch.float32
        # Slack is for a kernel's own formula, such as a fast exp: a few units of its arithmetic.
        self._slack = unit(arithmetic) * (16 * size + 8 * row_rms)
        if self._dtype.itemsize > 1 and self._dtype != torch.float16:
            self._slack += torch.finfo(self._dtype).tiny  # GPUs may flush subnormal results.
        largest = size.amax(-1, keepdim=True).maximum(size.square().mean().sqrt())
        self._cap = NARROW_ROUNDINGS * min(unit(self._dtype), unit(narrow)) * largest

    def widen(self, noisy: Tensor, everywhere: bool) -> None:
        """Take in one noisy replay. With `everywhere`, each op in it rounded to `narrow`."""
        swings = self._all_narrow if everywhere else self._as_written
        swings.add(distance(self._comparable(noisy), self._exact))

    def judge(self, got: Tensor, criteria: Criteria) -> Fault | None:
        """The first element over its bound, or else a bias, or else too large an RMS error."""
        value, native, exact = self._comparable(got), self._comparable(self.native), self._exact
        bound, error = self._bound(), distance(value, exact)
        bad = (error > bound) | (value.isnan() & ~exact.isnan())
        has_statistics = criteria.is_ordinary and self._as_written.count > 0
        if not has_statistics and not bad.any():
            return None

        # Where the reference itself overflows or underflows, either answer will do.
        own_error = distance(native, exact)
        is_native_off = (own_error > bound) | (native.isnan() != exact.isnan())
        is_between = error.maximum(distance(value, native)) <= own_error + bound
        is_tolerated = (is_between & ~value.isnan()) | ~_is_finite(self.native) | exact.isnan()
        bad = criteria.among_judged(self.name, bad & ~(is_native_off & is_tolerated))
        if bad.any():
            shown = exact.where(~self._is_infinite, exact * math.inf)
            return first_wrong(self.name, got, shown, bound, bad, criteria)

        usable = ~is_native_off & exact.isfinite() & _is_finite(got) & _is_finite(self.native)
        usable = criteria.among_judged(self.name, usable)
        if not has_statistics or usable.sum() < _FEWEST_FOR_STATISTICS:
            return None
        return self._bias(value, native, usable) or self._imprecision(error, own_error, usable)

    def _bound(self) -> Tensor:
        """The last rounding, the slack, and the most that rounding noise has moved each element."""
        swing = self._as_written.widest.maximum(self._all_narrow.widest.minimum(self._cap))
        is_number = ~self._is_infinite & ~self._exact.isnan()
        return (self._ulp / 2 + self._slack + swing).where(is_number, 0)

    def _comparable(self, values: Tensor) -> Tensor:
        """As float64, with all that overflows the dtype at the first step past its range."""
        values = values.detach().double()
        if self._dtype.itemsize == 1:
            return values
        limit = 2.0 ** min(math.frexp(torch.finfo(self._dtype).max)[1], 500)
        return values.clamp(-limit, limit)

    def _imprecision(self, error: Tensor, own_error: Tensor, usable: Tensor) -> Fault | None:
        """Each error is within its bound, but together they are larger than rounding makes them."""
        noise = self._as_written.deviation.maximum(self._all_narrow.deviation.minimum(self._cap))
        expected = noise.square() + self._ulp.square() / 12 + (self._slack / 4).square()
        weight = (self._scale + self._ulp).reciprocal().square()
        actual, allowed, own = (
            float((squares * weight)[usable].clamp(max=1).sum())
            for squares in (error.square(), expected, own_error.square())
        )
        ratio = math.sqrt(actual / max(allowed, own, 1e-300))
        if ratio <= _MAX_RMS_RATIO:
            return None
        at = first_index((error.square() / expected).where(usable, 0) > _MAX_RMS_RATIO**2)
        message = (
            f"the errors of {self.name} are {ratio:.1f} times what rounding explains, first at "
            f"{self.name}{list(at)}, which is {float(error[at]):.3g} from "
            f"{float(self._exact[at]):.6g}"
        )
        return Fault(Kind.IMPRECISE, message, element=(self.name, at))

    def _bias(self, value: Tensor, native: Tensor, usable: Tensor) -> Fault | None:
        """The errors lean one way, as they do when a kernel truncates."""
        # Values that agree, as in a constant row, err together and prove nothing.
        if self._truncates or self._exact[usable][:4096].unique().numel() < _FEWEST_FOR_STATISTICS:
            return None
        spacing = self._ulp + self._as_written.deviation
        for direction, if_positive, if_negative in (
            (self._exact.sign(), "away from zero", "toward zero"),
            (1, "upward", "downward"),
        ):
            error, own_error = (
                ((each - self._exact) * direction / spacing).where(usable, 0).clamp(-2, 2)
                for each in (value, native)
            )
            bias, own_bias = (float(each.sum() / usable.sum()) for each in (error, own_error))
            if min(abs(bias), abs(bias - own_bias)) < _MAX_BIAS_ULP:
                continue
            if not _is_significant(error * math.copysign(1, bias), usable):
                continue
            nearest = self._exact.to(self._dtype).double()
            at = first_index(usable & (value != nearest))
            message = (
                f"{self.name} errs {if_positive if bias > 0 else if_negative} by {abs(bias):.2f} "
                f"ulp on average; {self.name}{list(at)} is {float(value[at]):.9g}, and the value "
                f"nearest to {float(self._exact[at]):.9g} is {float(nearest[at]):.9g}"
            )
            return Fault(Kind.BIASED_ROUNDING, message, element=(self.name, at))
        return None


def _is_significant(error: Tensor, usable: Tensor) -> bool:
    """Whether errors, in ulp, are positive on average by more than chance.

    A row shares its statistics' errors, so rows are the samples, unless hardly any value errs the
    other way.
    """
    rows = error.reshape(-1, error.shape[-1] if error.ndim > 1 else 1).mean(-1)
    if len(rows) >= 24 and abs(rows.mean()) > 6 * rows.std() / len(rows) ** 0.5:
        return True
    return bool(((error[usable] > -0.02) & (error[usable] < 1.02)).double().mean() > 0.99)


def _is_repeated_or_negative(indices: Tensor) -> Tensor:
    """Marks each index that is negative, or equals an earlier one of its row."""
    ordered, order = indices.sort(stable=True)
    is_repeat = torch.zeros_like(indices, dtype=torch.bool)
    is_repeat.scatter_(-1, order[..., 1:], ordered[..., 1:] == ordered[..., :-1])
    return is_repeat | (indices < 0)


def _is_finite(values: Tensor) -> Tensor:
    return values.double().isfinite()
