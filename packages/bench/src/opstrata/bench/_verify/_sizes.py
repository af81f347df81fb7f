"""Find the sizes that an op accepts, by asking its generator and its reference."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify._case import Case
from opstrata.bench._verify._inputs import Inputs
from opstrata.bench._verify._tensors import Arguments, count_elements, tensors_of

SMALL = 60_000
MAX_ELEMENTS = 900_000


class Sizes:
    def __init__(self, inputs: Inputs, serves: Callable[[Arguments], bool]) -> None:
        self._inputs, self._serves = inputs, serves
        self._served: set[str] = set()
        self._limits = inputs.hooks.size_limits()
        self._elements: dict[str, int | None] = {}
        self.error = ""  # Why the last call was refused.

    def results(self, case: Case) -> dict[str, Any] | None:
        """What the reference yields, or None if it or the generator refuses the case."""
        subject = self._inputs.subject
        assert subject.op is not None
        self._elements[str(case)] = None
        try:
            arguments = self._inputs.make(case)
            with torch.no_grad():
                results = subject.results(subject.call(subject.op.reference, arguments), arguments)
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            return None
        if self._serves(arguments):
            self._served.add(str(case))
        self._elements[str(case)] = max(count_elements(arguments), count_elements(results))
        return results

    def elements(self, case: Case) -> int | None:
        if str(case) not in self._elements:
            self.results(case)
        return self._elements[str(case)]

    def is_served(self, case: Case) -> bool:
        """Whether the op takes the case, and the kernel does not decline it."""
        return self.elements(case) is not None and str(case) in self._served

    def nearest(self, case: Case, key: str, size: int) -> Case | None:
        """The case at this size, or at the next that the op's and the kernel's rules allow."""
        own = max(dict(case.sizes)[key], 1)
        others = [n for k, n in case.sizes if k != key and 1 < n <= 32]
        power, valid = 1 << (size - 1).bit_length(), None
        for multiple in (1, 2, *others, 8, 16, 32, 128, power, own) if size else (1,):
            rounded = math.ceil(size / multiple) * multiple
            if rounded > self._limits.get(key, rounded) or rounded > 2 * size + 128:
                continue
            if self.elements(resized := case.resized(**{key: rounded})) is not None:
                if self.is_served(resized) or not self.is_served(case):
                    return resized
                valid = valid or resized
        return valid

    def ladder(
        self, case: Case, key: str, sizes: Iterable[int], most: int = MAX_ELEMENTS
    ) -> Iterator[Case]:
        """The case at each of these ascending sizes, until it would hold too many elements."""
        known = [(0, 0), (dict(case.sizes)[key], self.elements(case) or 0)]
        for size in sizes:
            (a, at_a), (b, at_b) = sorted(known)[-2:]
            if size > b > a and at_b + (at_b - at_a) * (size - b) / (b - a) > most:
                return
            if found := self.nearest(case, key, size):
                point = dict(found.sizes)[key], self.elements(found) or 0
                if point[1] > most:
                    return
                known += [point] * (point not in known)
                yield found.but(grown=key)

    def shrunk(self, case: Case, most: int) -> Case:
        """With fewer tokens, and then with its largest sizes halved, until it is this small."""
        stuck: set[str] = set()
        while (elements := self._generated(case)) > most:
            sizes = {
                k: n
                for k, n in case.sizes
                if k not in stuck and n > (8 if k == self.tokens else 64)
            }
            if not sizes:
                break
            key = self.tokens if self.tokens in sizes else max(sizes, key=sizes.__getitem__)
            assert key is not None
            factor = 2 ** math.ceil(math.log2(elements / most)) if key == self.tokens else 2
            smaller = self.nearest(case, key, max(sizes[key] // factor, 5))
            if smaller is None or self._generated(smaller) >= elements:
                stuck.add(key)
            else:
                case = smaller
        return case

    @cached_property
    def tokens(self) -> str | None:
        """The key that counts the rows of the first tensor."""
        keys = dict(self._inputs.standard(0).sizes)
        return "tokens" if "tokens" in keys else self._key_of(0)

    @cached_property
    def width(self) -> str | None:
        """The key that sets the last dimension of the first tensor."""
        return self._key_of(-1)

    def _key_of(self, dim: int) -> str | None:
        case = self._inputs.standard(0)
        before = self._first(case)
        for key, size in case.sizes if before is not None else ():
            # Halving is the cheaper test, where the generator allows it.
            for other in (size // 2, size * 2 or 1):
                if (after := self._first(case.resized(**{key: other}))) is not None:
                    if before is not None and after.shape[dim] != before.shape[dim]:
                        return key
                    break
        return None

    def _first(self, case: Case) -> Tensor | None:
        try:
            tensors = [t for t in tensors_of(self._inputs.make(case)).values() if t.ndim]
        except Exception:
            return None
        return next((t for t in tensors if t.is_floating_point()), tensors[0] if tensors else None)

    def _generated(self, case: Case) -> int:
        try:
            return count_elements(self._inputs.make(case))
        except Exception:
            return 0
