"""Judge a call's results against the reference's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._lookup import dtype_name
from opstrata.bench._verify._subject import Fault, Subject
from opstrata.bench._verify._tape import Noise, Tape, unit
from opstrata.bench._verify._tensors import (
    Arguments,
    bits,
    copy_of,
    first_index,
    is_number_type,
    map_tensors,
    tensors_of,
)

Results = Mapping[str, Any]

# Noise is injected at this multiple of each rounding, and the widest swing seen is the bound.
_GAIN = 4.0
# A bound only widens with more replays, so a pass is quick and only a failure pays for them all.
_REPLAYS = (0, 3, 8, 16, 32)
# Keeping intermediates in the narrow dtype may cost this many roundings of a row's largest value.
_NARROW_ROUNDINGS = 6
_MAX_RMS_RATIO = 2.0
_MAX_BIAS_ULP = 0.15


class Expectation:
    """What the reference makes of one call. Raises whatever the reference raises."""

    def __init__(self, subject: Subject, arguments: Arguments, max_steps: float = math.inf) -> None:
        assert subject.op is not None
        reference, copies = subject.op.reference, map_tensors(lambda _, t: copy_of(t), arguments)
        self._tape = Tape(max_steps)
        returned = self._tape.record(lambda: subject.call(reference, copies))
        self.native = subject.results(returned, copies)
        self.returned_inputs = {
            name for name, t in self.native.items() if any(t is c for c in copies.values())
        }
        self.is_random = self._tape.is_random
        self._tensors = {n: t for n, t in self.native.items() if isinstance(t, Tensor)}
        self._outputs: dict[str, _Output] | None = None
        self._replays = 0
        first = [t for t in tensors_of(arguments).values() if is_number_type(t.dtype)][:1]
        dtypes = [t.dtype for t in (*first, *self._tensors.values()) if is_number_type(t.dtype)]
        self._work = max((d for d in dtypes if d.itemsize > 1), key=unit, default=torch.float32)

    def judge(
        self,
        results: Results,
        *,
        ordinary: bool = True,
        judged: Mapping[str, Tensor] | None = None,
        poison: int | None = None,
    ) -> Fault | None:
        """`ordinary` inputs have independent rounding errors, so their statistics count too.

        `judged` masks the elements to look at. `poison` is the byte that fresh memory held.
        """
        if (fault := mismatch(results, self.native, "the reference")) or self.is_random:
            return fault
        outputs = self._exact()
        for name, native in self._tensors.items():
            got, mask = results[name], None if judged is None else judged[name]
            if name not in outputs:
                fault = roughly(name, got, native, poison, mask)
            else:
                for replays in _REPLAYS:
                    self._replay_up_to(replays)
                    if not (fault := outputs[name].judge(got, ordinary, mask, poison)):
                        break
            if fault:
                return fault
        return None

    def _exact(self) -> dict[str, "_Output"]:
        if self._outputs is None:
            try:
                exact = self._tape.replay(list(self._tensors.values())) * self._tape.can_replay
            except Exception:  # A size that depends on the data came out otherwise.
                exact = []
            self._outputs = {
                name: _Output(name, native, value, self._work)
                for (name, native), value in zip(self._tensors.items(), exact, strict=False)
                if value.shape == native.shape and _is_plain(native.dtype)
            }
        return self._outputs

    def _replay_up_to(self, count: int) -> None:
        outputs = list(self._exact().values())
        while self._replays < count:
            self._replays += 1
            for everywhere in (False, True)[: 1 + (self._work.itemsize == 2)]:
                noise = Noise(self._replays, _GAIN, self._work, everywhere)
                try:
                    values = self._tape.replay([output.native for output in outputs], noise)
                except Exception:
                    continue
                for output, value in zip(outputs, values, strict=True):
                    if value.shape == output.native.shape:
                        output.widen(value, everywhere)


class _Output:
    """One output's exact values, and how far from them a correct kernel may be."""

    def __init__(self, name: str, native: Tensor, exact: Tensor, work: torch.dtype) -> None:
        self.name, self.native, self._dtype = name, native, native.dtype
        self._is_float = native.is_floating_point()
        self._exact = self._comparable(exact)
        self._swing = {everywhere: torch.zeros_like(self._exact) for everywhere in (False, True)}
        self._squares = {everywhere: torch.zeros_like(self._exact) for everywhere in (False, True)}
        self._count = 0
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
        self._cap = _NARROW_ROUNDINGS * min(unit(self._dtype), unit(work)) * largest

    def widen(self, noisy: Tensor, everywhere: bool) -> None:
        noisy = self._comparable(noisy)
        swing = _distance(noisy, self._exact)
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
            bad = bad if mask is None else bad & mask
            return _wrong(self.name, got, exact, bound, bad, poison) if bad.any() else None
        narrow = self._swing[True].minimum(self._cap)
        bound = self._ulp / 2 + self._slack + self._swing[False].maximum(narrow)
        bound = bound.where(~self._infinite & ~exact.isnan(), 0)
        error, own_error = _distance(value, exact), _distance(native, exact)
        bad = (error > bound) | (value.isnan() & ~exact.isnan())
        # Where the reference itself overflows or underflows, either answer will do.
        astray = (own_error > bound) | (native.isnan() != exact.isnan())
        between = error.maximum(_distance(value, native)) <= own_error + bound
        bad &= ~(astray & ((between & ~value.isnan()) | _lost(self.native) | exact.isnan()))
        good = ~astray & exact.isfinite() & ~_lost(got) & ~_lost(self.native)
        if mask is not None:
            bad, good = bad & mask, good & mask
        if bad.any():
            shown = exact.where(~self._infinite, exact * math.inf)
            return _wrong(self.name, got, shown, bound, bad, poison)
        if ordinary and self._count and good.sum() >= 64:
            return self._biased(value, native, good) or self._imprecise(error, own_error, good)
        return None

    def _comparable(self, values: Tensor) -> Tensor:
        """As float64, with all that overflows the dtype at the first step past its range."""
        values = values.detach().double()
        if self._is_float and self._dtype.itemsize > 1:
            limit = 2.0 ** min(math.frexp(torch.finfo(self._dtype).max)[1], 500)
            return values.clamp(-limit, limit)
        return values

    def _deviation(self, everywhere: bool) -> Tensor:
        return (self._squares[everywhere] / self._count).sqrt() / _GAIN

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
            f"{self.name}{list(at)}, which is {float(error[at]):.3g} from {float(self._exact[at]):.6g}",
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
    if not _is_plain(native.dtype) and not native.is_complex():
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
        relative = max(_NARROW_ROUNDINGS * unit(native.dtype), 2.0**-13)
        largest = size.amax(-1, keepdim=True).maximum(size.mean())
        bound = (relative * largest + ulp(largest, native.dtype)).expand(got.shape)
    return _distance(value, wanted) / bound, bound


def roughly(
    name: str, got: Tensor, native: Tensor, poison: int | None = None, mask: Tensor | None = None
) -> Fault | None:
    if not got.numel():
        return None
    excess, bound = rough_excess(got, native)
    bad = excess > 1 if mask is None else (excess > 1) & mask
    if native.is_complex():
        got, native = torch.view_as_real(got), torch.view_as_real(native)
    elif not _is_plain(native.dtype):
        got, native = bits(got), bits(native)
    return _wrong(name, got, native, bound, bad, poison) if bad.any() else None


def _lost(values: Tensor) -> Tensor:
    return ~values.double().isfinite()


def _is_plain(dtype: torch.dtype) -> bool:
    return is_number_type(dtype) or not (dtype.is_floating_point or dtype.is_complex)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between equal infinities and between NaNs, and infinite between NaN and a number."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def _wrong(
    name: str, got: Tensor, expected: Tensor, bound: Tensor, bad: Tensor, poison: int | None
) -> Fault:
    at = first_index(bad)
    count = f"{int(bad.sum())} of {bad.numel()} elements"
    if poison is not None and bool((got[at].reshape(1).view(torch.uint8) == poison).all()):
        return Fault("unwritten output", f"{name}{list(at)} was never written ({count} are wrong)")
    within = f" ± {float(bound[at]):.2g}" if 0 < float(bound[at]) < math.inf else ""
    return Fault(
        "wrong values",
        f"{name}{list(at)} is {float(got[at]):.7g}, and should be {float(expected[at]):.7g}{within} "
        f"({count} are wrong)",
    )
