"""Integers that cut a packed dimension into segments, as `cu_seqlens` does."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# A size of a call: a tensor's path and one of its dimensions, or an int argument's name and None.
Extent = tuple[str, int | None]


class Form(enum.Enum):
    """A way to write down the lengths of segments. The first that fits is the likeliest."""

    OFFSETS = enum.auto()  # Where each starts, and then where the last ends.
    ENDS = enum.auto()
    LENGTHS = enum.auto()
    STARTS = enum.auto()

    def write(self, lengths: Tensor) -> Tensor:
        ends = lengths.cumsum(0)
        if self == Form.OFFSETS:
            return torch.cat([ends.new_zeros(1), ends])
        if self == Form.STARTS:
            return ends - lengths
        return ends if self == Form.ENDS else lengths

    def read(self, values: Tensor) -> Tensor | None:
        """The lengths, or None if these values cannot be in this form."""
        values = values.long()
        if self == Form.OFFSETS and len(values) > 1 and values[0] == 0:
            lengths = values.diff()
        elif self == Form.ENDS and len(values) > 1:
            lengths = values.diff(prepend=values.new_zeros(1))
        elif self == Form.LENGTHS:
            lengths = values
        else:
            return None
        return lengths if bool((lengths >= 0).all()) else None


@dataclass(frozen=True)
class Segments:
    """Tensors that describe the same segments.

    Attributes:
        forms: The form of each, by its path. The first is the one that cases name.
        total: The size that the lengths add up to, if there is one.
    """

    forms: Mapping[str, Form]
    total: Extent | None

    @property
    def path(self) -> str:
        return next(iter(self.forms))

    def lengths(self, tensors: Mapping[str, Tensor]) -> Tensor:
        lengths = self.forms[self.path].read(tensors[self.path])
        assert lengths is not None
        return lengths

    def written(self, lengths: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each of its tensors for these lengths, in the dtype that it has."""
        return {p: form.write(lengths).to(tensors[p].dtype) for p, form in self.forms.items()}


def find_segments(
    vectors: Mapping[str, Tensor], totals: Mapping[Extent, int]
) -> Iterator[Segments]:
    """Among these integer vectors, each group that adds up to one of `totals`, or that agrees."""
    left = dict(vectors)
    for form in Form:
        for path in list(left):
            lengths = form.read(left[path]) if path in left else None
            if lengths is None or not lengths.any():
                continue
            forms = {path: form} | _matches(lengths, left, but=path)
            total = _total(lengths, form, totals, forms)
            is_told_twice = len(lengths) > 1 and len(set(forms.values())) > 1
            if total is not None or is_told_twice:
                left = {other: values for other, values in left.items() if other not in forms}
                yield Segments(forms, total)


def _matches(lengths: Tensor, vectors: Mapping[str, Tensor], but: str) -> dict[str, Form]:
    found: dict[str, Form] = {}
    for form in (Form.LENGTHS, Form.OFFSETS, Form.ENDS, Form.STARTS):
        for path, values in vectors.items():
            if path != but and torch.equal(values.long(), form.write(lengths)):
                found.setdefault(path, form)
    return found


def _total(
    lengths: Tensor, form: Form, totals: Mapping[Extent, int], own: Mapping[str, Form]
) -> Extent | None:
    total = int(lengths.sum())
    if form != Form.OFFSETS and total == len(lengths):  # Any vector of ones would pass.
        return None
    return next((e for e, size in totals.items() if size == total and e[0] not in own), None)


def rescaled(lengths: Tensor, count: int, total: int | None) -> Tensor:
    """So many segments, in the same proportions, that add up to `total` if that is given.

    Raises:
        ValueError: If some would be empty, and none of those given is.
    """
    tiled = lengths[torch.arange(count) % len(lengths)]
    if total is None or total == int(tiled.sum()):
        return tiled
    least = 1 if bool(lengths.all()) else 0
    if total < least * count or not tiled.any():
        raise ValueError(f"{count} segments cannot add up to {total}")
    ends = tiled.cumsum(0) * (total - least * count) // tiled.sum()
    return ends.diff(prepend=ends.new_zeros(1)) + least
