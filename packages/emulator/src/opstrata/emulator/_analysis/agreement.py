"""Whether two configs of an autotuner give the same results, but for rounding."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import torch

from opstrata.emulator._analysis.trials import Output, Trial, as_tensor
from opstrata.emulator._engine.address_space import View
from opstrata.emulator._engine.kernel import Kernel, WrittenPage

Pages = dict[int, WrittenPage]

_DTYPES = {
    **{
        f"i{8 * each.itemsize}": each
        for each in (torch.int8, torch.int16, torch.int32, torch.int64)
    },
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
_ROUNDING_OF_FP8 = 2**-2
_CERTAINTY = 4  # So many times what rounding explains.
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
    """One config's part of the pages that either wrote."""

    values: torch.Tensor
    is_changed: torch.Tensor


def disagreements(first: Trial, other: Trial) -> list[Disagreement]:
    kernels = [each.kernel for each in (first, other) if each.kernel is not None]
    rounding = max(map(_coarsest_rounding, kernels), default=0.0)
    found = []
    for key, output in (first.outputs | other.outputs).items():
        pair = [each.outputs.get(key) for each in (first, other)]
        if any(each.holds_signals for each in pair if each is not None):
            continue
        if disagreement := _compare(output, pair, rounding, first):
            found.append(disagreement)
    return found


def _compare(
    output: Output, pair: list[Output | None], rounding: float, trial: Trial
) -> Disagreement | None:
    one, other = ({} if each is None else each.pages for each in pair)
    if one.keys() == other.keys() and all(one[at].after == other[at].after for at in one):
        return None
    dtype, (begin, end) = _DTYPES.get(output.element, torch.int8), output.view.tensor.hull
    # Of each page that either wrote, the addresses that lie within the tensor.
    parts = {
        address: range(max(address, begin), min(address + len(page.before), end))
        for address, page in sorted((one | other).items())
    }
    if sum(map(len, parts.values())) < dtype.itemsize:
        return None
    sides = _results(one, other, parts, dtype), _results(other, one, parts, dtype)
    judged = _judge(*sides, dtype, rounding, trial)
    if judged is None:
        return None
    index, count, doubt = judged
    values = sides[0].values[index].item(), sides[1].values[index].item()
    offset = _address_of(index * dtype.itemsize, parts.values()) - begin
    return Disagreement(output.view.name, offset // dtype.itemsize, values, count, doubt)


def _results(own: Pages, others: Pages, parts: dict[int, range], dtype: torch.dtype) -> _Results:
    before, after = bytearray(), bytearray()
    for address, part in parts.items():
        page = own.get(address) or others[address]
        inside = slice(part.start - address, part.start - address + len(part))
        before += page.before[inside]
        after += (page.after if address in own else page.before)[inside]
    bits = _DTYPES[f"i{8 * dtype.itemsize}"]
    values = as_tensor(after, dtype)
    if dtype.is_floating_point:
        values = values.to(torch.float64 if dtype.itemsize == 8 else torch.float32)
    return _Results(values, as_tensor(before, bits) != as_tensor(after, bits))


def _judge(
    one: _Results, other: _Results, dtype: torch.dtype, rounding: float, trial: Trial
) -> tuple[int, int, str | None] | None:
    """The worst element, how many differ, and the doubt."""
    is_changed = one.is_changed | other.is_changed
    differs = is_changed & (one.values != other.values)
    if dtype.is_floating_point:
        differs &= ~(one.values.isnan() & other.values.isnan())
        errors = (one.values - other.values).abs().nan_to_num(torch.inf, torch.inf)
        explained = rounding * max(_largest(each.values[each.is_changed]) for each in (one, other))
    else:
        errors = (one.values.double() - other.values.double()).abs().clamp(min=1)
        explained = 1 if rounding and dtype.itemsize == 1 else 0  # It may be quantised.
    differs &= errors > explained
    if not differs.any():
        return None
    index, count = int(torch.where(differs, errors, 0).argmax()), int(differs.sum())
    by_both = one.is_changed & other.is_changed
    doubt = None
    if (differs & by_both).any() and (differs & ~by_both).any():
        doubt = "the launcher knows that each config lays it out in its own way"
    elif dtype.is_floating_point:
        # Where the terms of a sum cancel, rounding is a share of those and not of the result.
        if errors[index] <= max(_CERTAINTY * explained, rounding * _size_of_inputs(trial)):
            doubt = "that is only rounding"
    elif rounding and by_both[index] and count <= _SHARE_OF_TIES * int(is_changed.sum()):
        doubt = "those are ties"
    return index, count, doubt


def _largest(values: torch.Tensor) -> float:
    return float(values.abs().nan_to_num(0, 0).max()) if values.numel() else 0.0


def _size_of_inputs(trial: Trial) -> float:
    return max((_sampled_size(view, element) for view, element in trial.inputs), default=0.0)


def _sampled_size(view: View, element: str) -> float:
    dtype = _DTYPES.get(element, torch.int8)
    begin, _, run, *_ = view.tensor.encode(view.allocation)
    if not dtype.is_floating_point or run < dtype.itemsize:
        return 0.0
    return _largest(as_tensor(ctypes.string_at(begin, min(run, _SAMPLE_BYTES)), dtype).double())


def _coarsest_rounding(kernel: Kernel) -> float:
    """Zero for a kernel with no floats."""
    types = (type_ for each in kernel.instructions for type_ in each.operation.result_types)
    elements = {type_.element for type_ in types if type_.is_float}
    if kernel.tf32_dots:
        elements.add("f16")  # It has as many fraction bits.
    return max((_ROUNDING.get(element, _ROUNDING_OF_FP8) for element in elements), default=0.0)


def _address_of(position: int, parts: Iterable[range]) -> int:
    """Of a byte among these, laid end to end."""
    for part in parts:
        if position < len(part):
            return part[position]
        position -= len(part)
    raise IndexError(position)
