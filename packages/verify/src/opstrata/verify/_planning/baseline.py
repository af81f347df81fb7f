"""The small, plain calls from which the hard ones depart, and the options that they take."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.tensors import Results, are_identical
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._inputs.roles import extents_of
from opstrata.verify._oracle.accidents import Accidents, is_meant, watched_results
from opstrata.verify._planning import options
from opstrata.verify._planning.sizes import MAX_ELEMENTS, SMALL, Sizes

_SIZES_TO_TRY = (1, 8, 65, 257, 1100, 4201, 17001, 66001)


class Baseline:
    """The small, valid cases of one dtype and format, from which the hard ones are derived.

    Attributes:
        standard: The valid standard shapes, shrunk if they are too large to check.
        small: The same with few rows.
        aligned: The best of those to depart from, or another case if the kernel declines them all.
        base: That one at an uneven width, if the reference and the kernel take one.
        options: For each option its other values, each with a case at which it is valid.
        unvaried: The options of a plain function that its reference ignores, which stay as given.

    Raises:
        Invalid: If the generator or the reference raises even at the standard shapes.
    """

    def __init__(self, maker: CallMaker, serves: Callable[[Arguments], bool]) -> None:
        self.maker = maker
        self.sizes = sizes = Sizes(maker, serves)
        shapes = map(maker.standard, range(len(maker.shapes)))
        standard = [sizes.shrunk(case, MAX_ELEMENTS) for case in shapes]
        self.standard = [case for case in standard if sizes.is_valid(case)]
        if not self.standard:
            raise Invalid(sizes.latest_error)
        # An op with many sizes has many cases, and so gets fewer rows.
        rows = 6 if len(self.standard[0].sizes) < 4 else 4
        self.small = [self.with_tokens(sizes.shrunk(case, SMALL), rows) for case in self.standard]
        self.aligned = max(self.small, key=self._suitability)
        self.unvaried: list[str] = []
        if not sizes.is_served(self.aligned):
            self.depart_from(self.aligned)
            self.aligned = next(filter(sizes.is_served, self._other_starting_cases()), self.aligned)
        self.depart_from(self._uneven(self.aligned))

    def depart_from(self, base: Case) -> None:
        self.base = base
        self.arguments = self.maker.make(base)
        self.options = self._valid_options()

    def with_tokens(self, case: Case, count: int) -> Case:
        """With about so many rows, unless they are cut into segments, which need more."""
        key = self.sizes.tokens
        if key is None or key == self.sizes.width:
            return case
        if count < case.size(key) and self._has_packed_rows:
            return case
        return self._if_served(self.sizes.nearest(case, key, count), case)

    @functools.cached_property
    def _has_packed_rows(self) -> bool:
        case = self.standard[0]
        extents = extents_of(self.maker.make(case))
        totals = [extents[group.total] for group in self.maker.roles(case).segments if group.total]
        return self.sizes.tokens is not None and case.size(self.sizes.tokens) in totals

    def with_all_options(self, case: Case, pick: int = -1) -> Case:
        """Each option moved, as far as the reference and the kernel take them together."""
        for name, pairs in self.options.items():
            _, value = pairs[pick % len(pairs)]
            moved = case.opting(**{name: value})
            if self.sizes.is_valid(moved):
                case = self._if_served(moved, case)
        return case

    def absent_tensors(self) -> list[str]:
        """The optional parameters that may take a tensor, and get none in any case.

        The reference cannot show which shape the kernel expects, since it would broadcast others.
        """
        calls = [self.arguments, *map(self.maker.make, self.small)]
        return [
            name
            for name in options.optional_tensors(self.maker.subject)
            if name not in self.options and all(call.get(name) is None for call in calls)
        ]

    def _if_served(self, new: Case | None, old: Case) -> Case:
        """The new case, unless the kernel takes only the old one."""
        if new is None or (self.sizes.is_served(old) and not self.sizes.is_served(new)):
            return old
        return new

    def _suitability(self, case: Case) -> tuple[int, ...]:
        """Best is one that the kernel takes, with every optional tensor and no trivial size."""
        tensors = len(tensors_of(self.maker.make(case)))
        nontrivial = sum(size > 1 for _, size in case.sizes)
        return self.sizes.is_served(case), tensors, nontrivial, -(self.sizes.elements(case) or 0)

    def _other_starting_cases(self) -> Iterator[Case]:
        """Cases that a specialised kernel may take: at another option, or at another size."""
        yield from self.standard
        for name, pairs in self.options.items():
            yield from (home.opting(**{name: value}) for home, value in pairs)
        for key, _ in self.aligned.sizes:
            for case in self.sizes.ladder(self.aligned, key, _SIZES_TO_TRY, MAX_ELEMENTS // 2):
                yield case.but(grown=None)

    def _uneven(self, case: Case) -> Case:
        key = self.sizes.width
        if key is None or not self.sizes.is_served(case):
            return case
        width = case.size(key)
        for size in (203 if width > 128 else max(width, 32) + 11, width + 11):
            uneven = self.sizes.nearest(case, key, size)
            if uneven is not None and self.sizes.is_served(uneven):
                if (self.sizes.elements(uneven) or 0) < 2 * SMALL:
                    return uneven
        return case

    def _valid_options(self) -> dict[str, list[tuple[Case, Any]]]:
        subject, found = self.maker.subject, {}
        if subject.reference is None:
            return {}
        for name, values in options.candidates(
            subject, self.maker.generator, self.arguments
        ).items():
            pairs = list(self._valid_values(name, values))
            if pairs and subject.op is None and not any(self._matters(name, *p) for p in pairs):
                if self.maker.is_fixed(name):  # A size, which the reference says may be less.
                    found[name] = pairs
                elif options.is_launch_setting(name, self.arguments):
                    value = self.arguments[name]
                    found[name] = [(self.base, each) for each in (2 * value, value // 2 or 4)]
                elif (
                    "seed" not in name.lower()
                ):  # It may mean something that the reference leaves out.
                    self.unvaried.append(name)
            elif pairs:
                found[name] = pairs
        return found

    def _valid_values(self, name: str, values: list[Any]) -> Iterator[tuple[Case, Any]]:
        subject, nonsense = self.maker.subject, None
        if options.is_free_text(subject, self.maker.generator, name, self.arguments[name]):
            nonsense = self.sizes.results(self.base.opting(**{name: options.NONSENSE}))
        for value in values:
            if nonsense is not None and value not in options.likely_words(subject):
                if self._gives(nonsense, self.base.opting(**{name: value})):
                    continue
            for home in (self.base, self.aligned, *self.small):
                if self.sizes.elements(home.opting(**{name: value})):
                    if type(value) is float and not value and self._breaks_down(home, name):
                        break
                    yield home, value
                    break

    def _breaks_down(self, home: Case, name: str) -> bool:
        """Whether with 0.0 the reference divides by zero or gives NaN, as for a cap or a base."""
        subject, arguments, accidents = self.maker.subject, self.maker.make(home), Accidents()
        zero = {**arguments, name: 0.0}
        watched_results(subject, zero, accidents)
        return accidents.divides_by_zero or not is_meant(subject, arguments, zero, False)

    def _matters(self, name: str, home: Case, value: Any) -> bool:
        """Whether the reference's results change.

        A cap or a clamp shows only at large values, and an `argmax` may move in few rows.
        """
        signed = self.maker.signed(self.arguments)[:1]
        large = [home.holding(path, "large") for path in signed]
        for case in (home, *large, self.with_tokens(home, 129).but(draw=1)):
            if not self._gives(self.sizes.results(case), case.opting(**{name: value})):
                return True
        return False

    def _gives(self, results: Results | None, case: Case) -> bool:
        own = self.sizes.results(case)
        return results is not None and own is not None and are_identical(own, results)
