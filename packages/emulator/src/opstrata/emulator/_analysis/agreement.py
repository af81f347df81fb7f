"""Whether two configs of an autotuner give the same results, but for rounding."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from opstrata.emulator._analysis.trials import Trial
from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.kernel import Kernel
from opstrata.emulator._engine.saved_pages import bytes_at
from opstrata.emulator._lowering.rules.dots import has_short_sums

_DTYPES = {
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f8E5M2FNUZ": torch.float8_e5m2fnuz,
}
# What another order of work may change, as a share of the largest result. For the narrow types it
# is a few roundings, and for the wide ones that of a long sum.
_ROUNDING = {"f64": 2**-36, "f32": 2**-12, "f16": 2**-8, "bf16": 2**-5}
_ROUNDING_OF_FP8 = 2**-3
# The IR's operations that may round their result. The others only load, move or widen.
_ROUNDERS = (
    *("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.truncf", "math."),
    *("tt.dot", "tt.fp_to_fp", "tt.atomic_rmw", "tt.extern", "tt.elementwise_inline_asm"),
)
_CERTAINTY = 4  # So many times what rounding explains.
_SENTINEL = 1024  # A result so many times as large as any that differs is a mask, such as -1e9.
_SHARE_OF_TIES = 0.02  # Of the integers that are made from floats, as by an argmax.
_SAMPLE_BYTES = 4096


class Disagreement(NamedTuple):
    """The element that differs most. `doubt` says why that may be meant, if it may."""

    tensor: str | None
    offset: int
    values: tuple[float, float]
    elements: int  # How many differ.
    doubt: str | None


class _Results(NamedTuple):
    """What one config left in the elements that either wrote."""

    values: torch.Tensor
    is_written: torch.Tensor


def disagreements(first: Trial, other: Trial) -> list[Disagreement]:
    trials, found = (first, other), []
    rounding = max(_coarsest_rounding(each.kernel) for each in trials if each.kernel is not None)
    for key, output in (first.outputs | other.outputs).items():
        if any(each.outputs[key].holds_signals for each in trials if key in each.outputs):
            continue
        if _are_identical(first, other, key):
            continue
        dtype = _DTYPES.get(output.element, torch.int8)
        addresses, one, two = _gathered(first, other, key, dtype)
        comparison = _Comparison(one, two, dtype, rounding, _size_of_inputs(first))
        differs = comparison.differs()
        if differs.any():
            worst = int(torch.where(differs, comparison.errors(), 0).argmax())
            offset = (int(addresses[worst]) - output.view.tensor.address) // dtype.itemsize
            values = one.values[worst].item(), two.values[worst].item()
            count, doubt = int(differs.sum()), comparison.doubt(differs)
            found.append(Disagreement(output.view.name, offset, values, count, doubt))
    return found


def _are_identical(first: Trial, other: Trial, key: tuple[str | None, int]) -> bool:
    if key not in first.outputs or key not in other.outputs:
        return False
    addresses = first.outputs[key].writers.keys()
    if addresses != other.outputs[key].writers.keys():
        return False
    return all(torch.equal(first.pages[at].after, other.pages[at].after) for at in addresses)


def _gathered(
    first: Trial, other: Trial, key: tuple[str | None, int], dtype: torch.dtype
) -> tuple[torch.Tensor, _Results, _Results]:
    """The addresses of the tensor's elements that either wrote, and what each left there."""
    trials, size = (first, other), dtype.itemsize
    writers = [each.outputs[key].writers if key in each.outputs else {} for each in trials]
    addresses = []
    parts: tuple[list[_Results], list[_Results]] = ([], [])
    for address in sorted(writers[0].keys() | writers[1].keys()):
        untouched = (first.pages.get(address) or other.pages[address]).before
        whole = slice(len(untouched) // size * size)
        sides = []
        for trial, own in zip(trials, writers, strict=True):
            page = trial.pages.get(address)
            is_written = torch.zeros_like(untouched, dtype=torch.bool)
            if page is not None and address in own:
                is_written = page.was_written_by(own[address])
            contents = untouched if page is None else page.after
            sides.append(_Results(contents[whole].view(dtype), is_written[whole][::size]))
        chosen = (sides[0].is_written | sides[1].is_written).nonzero()[:, 0]
        addresses.append(address + size * chosen)
        for part, side in zip(parts, sides, strict=True):
            values = side.values.double() if dtype.is_floating_point else side.values
            part.append(_Results(values[chosen], side.is_written[chosen]))
    one, two = (_Results(*map(torch.cat, zip(*part, strict=True))) for part in parts)
    return torch.cat(addresses), one, two


@dataclass(frozen=True)
class _Comparison:
    """Of one tensor. `rounding` is zero for a kernel that rounds nothing."""

    one: _Results
    other: _Results
    dtype: torch.dtype
    rounding: float
    size_of_inputs: float

    def errors(self) -> torch.Tensor:
        """Infinite where just one is NaN, and at least 1 between unequal integers."""
        one, other = self.one.values, self.other.values
        errors = (one.double() - other.double()).abs().nan_to_num(torch.inf, torch.inf)
        is_same = (one == other) | (one.isnan() & other.isnan())
        return torch.where(is_same, 0, errors if self.dtype.is_floating_point else errors.clamp(1))

    def differs(self) -> torch.Tensor:
        if self.dtype.is_floating_point:
            return self.errors() > self._explained()
        return self.errors() > (self._by_both() & self._may_be_quantised())

    def doubt(self, differs: torch.Tensor) -> str | None:
        by_both = self._by_both()
        if (differs & by_both).any() and (differs & ~by_both).any():
            return "the launcher reads just what the chosen config wrote, or resets the rest"
        if self._have_one_total():
            return "they are partial sums, or in no fixed order"
        if self.dtype.is_floating_point and self._is_near_rounding():
            return "that is rounding"
        if not self.dtype.is_floating_point and self._may_be_ties(differs):
            return "those are ties"
        return None

    def _by_both(self) -> torch.Tensor:
        return self.one.is_written & self.other.is_written

    def _explained(self) -> float:
        sizes = torch.maximum(_sizes(self.one.values), _sizes(self.other.values))
        differing = torch.where(self.errors() > 0, sizes, 0)
        if not differing.any():
            return 0.0
        return self.rounding * float(sizes[sizes <= _SENTINEL * differing.max()].max())

    def _may_be_quantised(self) -> bool:
        """Rounding may move such a byte by one. Booleans are bytes too, and are no such thing."""
        is_boolean = bool(((self.one.values == 0) | (self.one.values == 1)).all())
        return bool(self.rounding) and self.dtype.itemsize == 1 and not is_boolean

    def _have_one_total(self) -> bool:
        changes = self.one.values.double() - self.other.values.double()
        if not changes.isfinite().all():
            return False
        return bool(changes.sum().abs() <= self.rounding * changes.norm())

    def _is_near_rounding(self) -> bool:
        """Where the terms of a sum cancel, rounding is a share of those and not of the result."""
        limit = max(_CERTAINTY * self._explained(), self.rounding * self.size_of_inputs)
        return bool(self.errors().max() <= limit)

    def _may_be_ties(self, differs: torch.Tensor) -> bool:
        are_few = int(differs.sum()) <= _SHARE_OF_TIES * len(differs)
        return bool(self.rounding) and are_few and bool(self._by_both()[differs].all())


def _sizes(values: torch.Tensor) -> torch.Tensor:
    return values.abs().nan_to_num(0, 0)


def _size_of_inputs(trial: Trial) -> float:
    return max((_sampled_size(view, element) for view, element in trial.inputs), default=0.0)


def _sampled_size(view: View, element: str) -> float:
    dtype = _DTYPES.get(element, torch.int8)
    begin, _, run, *_ = view.tensor.encode(view.allocation)
    size = min(run, _SAMPLE_BYTES) // dtype.itemsize * dtype.itemsize
    if not dtype.is_floating_point or size <= 0:
        return 0.0
    sizes = _sizes(bytes_at(begin, size).clone().view(dtype).double())
    return float(sizes.max().clamp(max=_SENTINEL * sizes.median()))


def _coarsest_rounding(kernel: Kernel) -> float:
    operations = {each.operation for each in kernel.instructions}
    rounders = (each for each in operations if each.name.startswith(_ROUNDERS))
    elements = {type_.element for each in rounders for type_ in each.result_types if type_.is_float}
    if kernel.tf32_dots:
        elements.add("f16")  # It has as many fraction bits.
    if any(map(has_short_sums, kernel.instructions)):
        elements.add("bf16")  # Over a long K it loses as much.
    return max((_ROUNDING.get(element, _ROUNDING_OF_FP8) for element in elements), default=0.0)
