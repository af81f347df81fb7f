"""The cases that change what the tensors hold."""

import functools
from collections.abc import Iterator, Sequence

import torch

from opstrata.harness.nesting import parameter_of, tensors_of
from opstrata.verify._emulator import OverBudget
from opstrata.verify._inputs.case import ALL, Case
from opstrata.verify._inputs.integers import INTEGER_KINDS
from opstrata.verify._inputs.numbers import NUMBER_KINDS, plain_numbers
from opstrata.verify._inputs.roles import IntegerRoles
from opstrata.verify._inputs.values import (
    ABYSS,
    LIFTED,
    NONFINITE,
    PATTERNS,
    PEAK,
    SIGNED,
    STALE,
    TROUGH,
)
from opstrata.verify._oracle.accidents import takes_softmax
from opstrata.verify._oracle.ignored import ignored_elements
from opstrata.verify._planning.baseline import Baseline

_FOR_LATER_TENSORS = ("zeros", "tiny", "large", "outliers", "shifted", "negative")
_FOR_ALL_AT_ONCE = ("zeros", "tiny", "moderate", "large", "outliers")
_NEED_WIDE_RANGE = ("minute", "huge")
_HAVE_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
# What is tried where the generator declares nothing: in the first tensor, and in the others.
_UNDECLARED_FIRST = ("nan", "-inf-prefix", "-inf-row", "-inf", "-inf-suffix", "inf", "nan-row")
_UNDECLARED_LATER = ("nan", "-inf-row", "nan-row")
_FOR_GROWN_SIZES = ("last", "below-edges", "edges", "above-edges")


class Contents:
    """Lists the cases with hard floats, hard integers, NaN and infinities.

    With no reference there are none, since nothing could say which values are valid.

    Attributes:
        signed: The float tensors that may take any value.
    """

    def __init__(self, baseline: Baseline) -> None:
        self._maker, self._base = baseline.maker, baseline.base
        self._arguments, self._tensors = baseline.arguments, tensors_of(baseline.arguments)
        self._options = baseline.options
        self._has_reference = self._maker.subject.reference is not None
        self._changeable = self._maker.changeable(self._arguments) if self._has_reference else []
        self.signed = self._maker.signed(self._arguments) if self._has_reference else []

    @functools.cached_property
    def _roles(self) -> IntegerRoles:
        return self._maker.roles(self._base)

    @property
    def has_segments(self) -> bool:
        return bool(self._roles.segments)

    @property
    def has_indices(self) -> bool:
        return any(role.limits and not role.is_length for role in self._roles.ranges.values())

    def floats(self) -> Iterator[Case]:
        for index, path in enumerate(self._changeable):
            if path not in self.signed:
                kinds = ["varied", "lower", "higher"]
            else:
                kinds = ["varied", *(_FOR_LATER_TENSORS if index else SIGNED)]
            if self._tensors[path].dtype not in _HAVE_WIDE_RANGE:
                kinds = [kind for kind in kinds if kind not in _NEED_WIDE_RANGE]
            yield from (self._base.holding(path, kind) for kind in kinds)
        if len(self.signed) > 1:
            yield from (self._base.holding(ALL, kind) for kind in _FOR_ALL_AT_ONCE)

    def low_scores(self, home: Case) -> Iterator[Case]:
        """Scores far below a finite number that a kernel may mask with, such as -1e8."""
        paths = [path for path in self.signed if self._tensors[path].itemsize > 1]
        if not paths or not self._takes_softmax:
            return
        query, *others = paths
        if self._tensors[query].dtype in _HAVE_WIDE_RANGE:
            yield home.holding(query, ABYSS)
        width = self._tensors[query].shape[-1:]
        alike = [path for path in others if self._tensors[path].shape[-1:] == width]
        if alike:
            lifted = [(path, LIFTED) for path in others if path != alike[0]]
            yield home.but(values=((query, PEAK), (alike[0], TROUGH), *lifted))

    @functools.cached_property
    def _takes_softmax(self) -> bool:
        return takes_softmax(self._maker.subject, self._arguments)

    def numbers(self, home: Case) -> Iterator[Case]:
        """Negative and extreme values, in the integers that are no indices."""
        if not self._has_reference:
            return
        for path in plain_numbers(self._maker.subject, self._arguments, self._roles):
            if not self._maker.is_fixed(path):
                yield from (home.holding(path, kind) for kind in NUMBER_KINDS)

    def draws(self) -> Iterator[Case]:
        """Other seeds, and more of them where there are integers to draw."""
        has_integers = not all(tensor.is_floating_point() for tensor in self._tensors.values())
        return (self._base.but(draw=draw) for draw in range(2, 10 if has_integers else 4))

    def nonfinite(self, home: Case, patterns: Sequence[str] | None = None) -> Iterator[Case]:
        for path, kind in self._nonfinite_kinds():
            if patterns is None or kind.endswith(tuple(patterns)):
                yield home.holding(path, kind)
        if patterns is None and self._maker.generator.nonfinite_values() is None:
            yield from self._empty_rows_together(home)

    def _empty_rows_together(self, home: Case) -> Iterator[Case]:
        """One row of -inf in all tensors of a shape, as in two attentions that both saw no key."""
        alike: dict[torch.Size, list[str]] = {}
        for path in self.signed:
            if self._tensors[path].itemsize > 1:
                alike.setdefault(self._tensors[path].shape, []).append(path)
        for paths in alike.values():
            if len(paths) > 1:
                yield home.but(values=tuple((path, "-inf-row") for path in paths))

    def _nonfinite_kinds(self) -> Iterator[tuple[str, str]]:
        declared = self._maker.generator.nonfinite_values()
        if declared is None:
            for index, path in enumerate(self.signed):
                if self._tensors[path].itemsize > 1:
                    kinds = _UNDECLARED_LATER if index else _UNDECLARED_FIRST
                    yield from ((path, kind) for kind in kinds)
            return
        for path in self._tensors:
            admitted = [str(float(value)) for value in declared.get(parameter_of(path), ())]
            for name in NONFINITE:
                if name in admitted:
                    yield from ((path, name + pattern) for pattern in PATTERNS)

    @functools.cached_property
    def _partly_ignored(self) -> list[str]:
        """The float tensors of which the reference ignores some elements."""
        if not self._has_reference or not any(map(self._maker.may_be_stale, self._tensors)):
            return []
        try:
            ignored = ignored_elements(self._maker.subject, self._arguments)
        except (Exception, OverBudget):
            return []
        return [path for path in ignored if self._maker.may_be_stale(path)]

    def stale(self) -> Iterator[Case]:
        tables = [path for path in self._roles.ranges if self._tensors[path].ndim == 2]
        for path in (*self._partly_ignored, *tables):
            if path in self._partly_ignored or not self._maker.is_fixed(path):
                yield self._base.holding(path, STALE)
        if self._has_reference and any(map(self._maker.may_be_stale, self._tensors)):
            for name, pairs in self._options.items():  # A window ignores what lies before it.
                if type(pairs[0][1]) is int:
                    yield from (h.opting(**{name: v}).holding(ALL, STALE) for h, v in pairs[1:3])

    def integers(self, home: Case, is_grown: bool = False) -> Iterator[Case]:
        """At a size that has grown, only what that can change: lengths and the last index."""
        if not self._has_reference:
            return
        paths = [*self._roles.ranges, *(group.path for group in self._roles.segments)]
        masks = [path for path, tensor in self._tensors.items() if tensor.dtype == torch.bool]
        for path in paths if is_grown else [*paths, *masks]:
            if self._maker.is_fixed(path):
                continue
            role = self._roles.ranges.get(path)
            is_length = role is None or role.is_length
            if path in masks:
                kinds: Sequence[str] = ("zero", "one")
            elif is_grown:
                kinds = _FOR_GROWN_SIZES if is_length else ("last",)
            else:
                kinds = INTEGER_KINDS
            for kind in kinds:
                yield home.holding(path, kind)
                if self._partly_ignored and not is_grown and kind in ("one", "padding"):
                    yield home.holding(path, kind).holding(ALL, STALE)
