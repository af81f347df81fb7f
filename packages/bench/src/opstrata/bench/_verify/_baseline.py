"""The small, plain calls from which the hard ones depart, and the options that they take."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify import _options
from opstrata.bench._verify._case import Case
from opstrata.bench._verify._inputs import Inputs
from opstrata.bench._verify._sizes import MAX_ELEMENTS, SMALL, Sizes
from opstrata.bench._verify._tensors import Arguments, bits, tensors_of

_TRIES = (1, 8, 65, 257, 1100, 4201, 17001, 66001)


class Refused(Exception):
    """The generator or the reference raises even at the standard shapes."""


class Baseline:
    """`base` has an uneven width if op and kernel allow one, and `aligned` a standard one."""

    def __init__(self, inputs: Inputs, serves: Callable[[Arguments], bool]) -> None:
        self.inputs = inputs
        self.sizes = sizes = Sizes(inputs, serves)
        shapes = map(inputs.standard, range(len(inputs.shapes)))
        standard = [sizes.shrunk(case, MAX_ELEMENTS) for case in shapes]
        self.standard = [case for case in standard if sizes.elements(case) is not None]
        if not self.standard:
            raise Refused(sizes.error)
        # An op with many sizes has many cases, and so gets fewer rows.
        rows = 6 if len(self.standard[0].sizes) < 4 else 4
        self.small = [self.with_tokens(sizes.shrunk(case, SMALL), rows) for case in self.standard]
        self.base = self.aligned = max(self.small, key=self._merit)
        self.options = self._valid_options()
        if not sizes.is_served(self.aligned):
            self.aligned = next(filter(sizes.is_served, self._elsewhere()), self.aligned)
        self.base = self._uneven(self.aligned)
        self.options = self._valid_options()
        self.arguments = inputs.make(self.base)

    def with_tokens(self, case: Case, count: int) -> Case:
        key = self.sizes.tokens
        if key is None or key == self.sizes.width:
            return case
        return self._if_served(self.sizes.nearest(case, key, count), case)

    def with_all_options(self, case: Case, pick: int = -1) -> Case:
        """Each option moved, as far as the reference and the kernel take them together."""
        for name, pairs in self.options.items():
            moved = case.opting(**{name: pairs[pick % len(pairs)][1]})
            case = self._if_served(moved, case) if self.sizes.elements(moved) else case
        return case

    def _if_served(self, new: Case | None, old: Case) -> Case:
        return new if new and self.sizes.is_served(new) >= self.sizes.is_served(old) else old

    def _merit(self, case: Case) -> tuple[int, ...]:
        """Best is one that the kernel takes, with every optional tensor and no trivial size."""
        tensors = len(tensors_of(self.inputs.make(case)))
        varied = sum(size > 1 for _, size in case.sizes)
        return self.sizes.is_served(case), tensors, varied, -(self.sizes.elements(case) or 0)

    def _elsewhere(self) -> Iterator[Case]:
        """Where a specialised kernel may be at home: at another option, or at another size."""
        yield from self.standard
        for name, pairs in self.options.items():
            yield from (home.opting(**{name: value}) for home, value in pairs)
        for key, _ in self.aligned.sizes:
            for case in self.sizes.ladder(self.aligned, key, _TRIES, MAX_ELEMENTS // 2):
                yield case.but(grown=None)

    def _uneven(self, case: Case) -> Case:
        if (key := self.sizes.width) is None or not self.sizes.is_served(case):
            return case
        width = dict(case.sizes)[key]
        for size in (203 if width > 128 else max(width, 32) + 11, width + 11):
            uneven = self.sizes.nearest(case, key, size)
            fits = uneven and (self.sizes.elements(uneven) or 0) < 2 * SMALL
            if fits and (found := self._if_served(uneven, case)) is not case:
                return found
        return case

    def _valid_options(self) -> dict[str, list[tuple[Case, Any]]]:
        """For each option, its values, each with a small case at which the reference takes it."""
        subject, hooks, found = self.inputs.subject, self.inputs.hooks, {}
        for name, values in _options.candidates(
            subject, hooks, self.inputs.make(self.base)
        ).items():
            junk = None
            if _options.is_free_text(subject, hooks, name):
                junk = self.sizes.results(self.base.opting(**{name: _options.NONSENSE}))
            pairs = []
            for value in values:
                homes = (self.base, self.aligned, *self.small)
                valid = (
                    home for home in homes if self.sizes.elements(home.opting(**{name: value}))
                )
                is_meant = junk is None or value in _options.likely_words(subject)
                if (home := next(valid, None)) and (is_meant or not self._gives(junk, name, value)):
                    pairs.append((home, value))
            found[name] = pairs
        return {name: pairs for name, pairs in found.items() if pairs}

    def _gives(self, junk: dict[str, Any] | None, name: str, value: Any) -> bool:
        """Whether the reference treats this value as it treats nonsense."""
        results = junk and self.sizes.results(self.base.opting(**{name: value}))
        if not junk or not results:
            return False
        return all(
            isinstance(a, Tensor) and torch.equal(bits(a), bits(b))
            for a, b in zip(junk.values(), results.values(), strict=False)
        )
