"""Hard values for integers that are plain numbers, and not indices, lengths or offsets."""

from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, are_identical, copy_of
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.integers import is_sorted
from opstrata.verify._inputs.roles import IntegerRoles
from opstrata.verify._oracle.accidents import is_meant, watched_results
from opstrata.verify._oracle.positions import bounds_positions
from opstrata.verify._oracle.rough import agree
from opstrata.verify._subject import Subject

_EXTREMES = ("largest", "smallest")
NUMBER_KINDS = ("sentinel", "negated", *_EXTREMES)
_NARROW = (torch.int8, torch.uint8, torch.int16)
_WIDE = (torch.int32, torch.int64)
_LARGEST = 2**40  # Well past 32 bits, with room left for sums in 64.


def plain_numbers(subject: Subject, arguments: Arguments, roles: IntegerRoles) -> list[str]:
    """The paths of the integer tensors that nothing is known to limit."""
    limited = {*roles.frozen, *(path for group in roles.segments for path in group.forms)}
    for path, role in roles.ranges.items():
        if role.limits or role.has_hidden_limit or role.is_count:
            limited.add(path)
    found = []
    for path, tensor in tensors_of(arguments).items():
        # A wide one that is written was not probed, and may be a length that grows.
        is_known = tensor.dtype in _NARROW or (tensor.dtype in _WIDE and not subject.writes(path))
        if is_known and path not in limited and not _holds_flags(tensor):
            found.append(path)
    return found


def _holds_flags(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def with_hard_numbers(
    subject: Subject, arguments: Arguments, path: str, kind: str
) -> dict[str, Any]:
    """The call with numbers of this kind in one tensor.

    Raises:
        Invalid: If the kind does not suit the tensor, or the reference does not take it on purpose.
    """
    tensor = tensors_of(arguments)[path]
    if tensor.dtype not in (*_NARROW, *_WIDE) or not (tensor.is_signed() or kind == "largest"):
        raise Invalid(f"{path} cannot hold such numbers")
    values = copy_of(_hard(tensor, kind), like=tensor, dtype=tensor.dtype)
    hard = replaced(arguments, {path: values})
    usual, results = watched_results(subject, arguments), watched_results(subject, hard)
    if usual is None or results is None or not is_meant(subject, arguments, hard, False):
        raise Invalid(f"the reference does not take {kind} in {path} on purpose")
    if are_identical(usual, results):
        raise Invalid(f"the reference ignores {path}")
    if bounds_positions(subject, arguments, tensor):
        raise Invalid(f"{path} holds lengths or positions")
    if kind in _EXTREMES and tensor.dtype in _WIDE:
        nudged = watched_results(subject, replaced(arguments, {path: values - (values >> 21)}))
        if not _floats_agree(results, nudged):  # As for the cosine of a position.
            raise Invalid(f"with {kind} in {path}, the reference's floats are only noise")
    widened = watched_results(subject, replaced(arguments, {path: values.long()}))
    if widened is not None and not _hold_the_same_numbers(results, widened):
        raise Invalid(f"the reference itself overflows with {kind} in {path}")
    return hard


def _hard(tensor: Tensor, kind: str) -> Tensor:
    values, largest = tensor.long(), min(torch.iinfo(tensor.dtype).max, _LARGEST)
    is_chosen = torch.arange(values.numel()).view(values.shape) % 3 == 0
    if kind == "sentinel":
        hard = values.masked_fill(is_chosen, -1)
    elif kind == "negated":
        hard = values.where(is_chosen.roll(1) & ~is_chosen, -values.clamp(min=-largest))
    else:
        hard = (largest - values.abs() % (largest // 2)) * (1 if kind == "largest" else -1)
    return hard.sort().values if is_sorted(tensor) else hard


def _floats_agree(first: Results, second: Results | None) -> bool:
    floats = {name: t for name, t in tensors_of(first).items() if t.is_floating_point()}
    return second is None or all(agree(second[name], each) for name, each in floats.items())


def _hold_the_same_numbers(first: Results, second: Results) -> bool:
    pairs = zip(tensors_of(first).values(), tensors_of(second).values(), strict=False)
    return all(
        one.shape == other.shape and torch.allclose(one.double(), other.double(), equal_nan=True)
        for one, other in pairs
    )
