"""Find the sizes that a subject takes, by asking its generator and its reference on the CPU."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.harness.errors import in_a_line
from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.tensors import count_elements
from opstrata.verify import _torch
from opstrata.verify._emulator import OverBudget
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.maker import CallMaker

# Elements in the arguments or the results of one call.
SMALL = 60_000
MAX_ELEMENTS = 900_000
_TOO_LARGE = 2**40  # Stands for the size of a call for which a reference loops too long.
_MOST_IN_A_REFERENCE = 2**25  # Elements of any one tensor that it makes.
_MOST_TORCH_CALLS = 3_000


class _CallLimit(TorchFunctionMode):
    """Raises OverBudget after so many calls of torch. `largest` counts any result's elements."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.largest = 1
        self._left = most

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= 1
        if self._left < 0:
            raise OverBudget
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.largest = max(self.largest, result.numel())
        return result


class Sizes:
    """Remembers which cases are valid. `serves` says whether the kernel would take a valid call."""

    def __init__(self, maker: CallMaker, serves: Callable[[Arguments], bool]) -> None:
        self._maker, self._serves = maker, serves
        self._limits = maker.generator.size_limits()
        self._elements: dict[str, int | None] = {}
        self._largest: dict[str, int] = {}  # The elements of the reference's largest tensor.
        self._served: set[str] = set()
        self.latest_error = ""

    def results(self, case: Case) -> dict[str, Any] | None:
        """What the reference yields, if there is one, or None if the case is not valid."""
        subject, results = self._maker.subject, {}
        self._elements[str(case)] = None
        try:
            arguments = self._maker.make(case)
            if subject.reference is not None:
                results = self._reference_results(case, arguments)
        except OverBudget:
            self._elements[str(case)] = _TOO_LARGE
            return None
        except Exception as error:
            self.latest_error = in_a_line(error)
            return None
        if self._maker.assumptions.admit(arguments) and self._serves(arguments):
            self._served.add(str(case))
        self._elements[str(case)] = max(count_elements(arguments), count_elements(results))
        return results

    def _reference_results(self, case: Case, arguments: Arguments) -> dict[str, Any]:
        subject = self._maker.subject
        kept = [
            tensor for path, tensor in tensors_of(arguments).items() if not subject.writes(path)
        ]
        versions = list(map(_torch.version_of, kept))
        is_standard = case.sizes == self._maker.standard(case.shape).sizes
        with _CallLimit(math.inf if is_standard else _MOST_TORCH_CALLS) as calls:
            results = subject.reference_results(arguments)
        self._largest[str(case)] = calls.largest
        if subject.op is None and versions != list(map(_torch.version_of, kept)):
            raise Invalid("the reference then writes to other arguments than in the example")
        return results

    def elements(self, case: Case) -> int | None:
        """How large the call is, or None if it is not valid."""
        if str(case) not in self._elements:
            self.results(case)
        return self._elements[str(case)]

    def is_valid(self, case: Case) -> bool:
        return self.elements(case) is not None

    def is_served(self, case: Case) -> bool:
        """Whether it is valid, meets the user's conditions, and is not declined by the kernel."""
        return self.is_valid(case) and str(case) in self._served

    def nearest(self, case: Case, key: str, size: int) -> Case | None:
        """The case at this size, or at the next that the reference and the kernel take."""
        valid = None
        if not self._fits_in_memory(case, key, size):
            return None
        for rounded in self._roundings(case, key, size):
            resized = case.resized(**{key: rounded})
            if self.elements(resized) == _TOO_LARGE:
                return valid
            if self.is_served(resized) or (self.is_valid(resized) and not self.is_served(case)):
                return resized
            if valid is None and self.is_valid(resized):
                valid = resized
        return valid

    def _fits_in_memory(self, case: Case, key: str, size: int) -> bool:
        """A reference's tensors may grow with the square of a size, as attention's scores do."""
        if size <= case.size(key) or not self.is_valid(case):
            return True
        room = _MOST_IN_A_REFERENCE / self._largest.get(str(case), 1)
        growth = size / max(case.size(key), 1)
        if growth**2 <= room or self._maker.subject.reference is None:
            return True
        if growth > room or room < 4:
            return False
        halfway = self.nearest(case, key, int(max(case.size(key), 1) * math.sqrt(room)))
        if halfway is None or halfway.size(key) <= case.size(key):
            return False
        return self._fits_in_memory(halfway, key, size)

    def rounder(self, case: Case, key: str) -> Iterator[Case]:
        """The case at ever rounder sizes, for a kernel that refuses this one."""
        size = case.size(key)
        multiples = (2, 16, 128, _power_of_two(size))
        for rounded in sorted({math.ceil(size / each) * each for each in multiples} - {size}):
            resized = case.resized(**{key: rounded})
            if rounded <= self._limits.get(key, rounded) and self.is_served(resized):
                yield resized

    def _roundings(self, case: Case, key: str, size: int) -> list[int]:
        """The size, and then the next multiples of what a rule might ask for."""
        others = [n for other, n in case.sizes if other != key and 1 < n <= 32]
        multiples = (1, 2, *others, 8, 16, 32, 128, _power_of_two(size), max(case.size(key), 1))
        rounded = dict.fromkeys(math.ceil(size / multiple) * multiple for multiple in multiples)
        return [
            each for each in rounded if each <= min(self._limits.get(key, each), 2 * size + 128)
        ]

    def ladder(
        self, case: Case, key: str, sizes: Iterable[int], most: int = MAX_ELEMENTS
    ) -> Iterator[Case]:
        """The case at each of these ascending sizes, until it would hold too many elements."""
        known = {0: 0, case.size(key): self.elements(case) or 0}
        for size in sizes:
            if _extrapolated(known, size) > most:
                return
            if (found := self.nearest(case, key, size)) is None:
                if self._elements.get(str(case.resized(**{key: size}))) == _TOO_LARGE:
                    return
                continue
            known[found.size(key)] = self.elements(found) or 0
            if known[found.size(key)] > most:
                return
            yield found.but(grown=key)

    def largest(self, case: Case, key: str, sizes: Iterable[int], most: int) -> Case | None:
        """The top of that ladder."""
        rungs = list(self.ladder(case, key, sizes, most))
        return rungs[-1] if rungs else None

    def shrunk(self, case: Case, most: int) -> Case:
        """With fewer tokens, and then with its largest sizes halved, until it is this small."""
        stuck: set[str] = set()
        while (elements := self._generated(case)) > most:
            sizes = {
                key: size
                for key, size in case.sizes
                if key not in stuck and size > (8 if key == self.tokens else 64)
            }
            if not sizes:
                break
            if self.tokens is not None and self.tokens in sizes:
                key, factor = self.tokens, 2 ** math.ceil(math.log2(elements / most))
            else:
                key, factor = max(sizes, key=sizes.__getitem__), 2
            smaller = self.nearest(case, key, max(sizes[key] // factor, 5))
            if smaller is None or self._generated(smaller) >= elements:
                stuck.add(key)
            else:
                case = smaller
        return case

    @functools.cached_property
    def tokens(self) -> str | None:
        """The key that counts the rows of the first tensor."""
        keys = dict(self._maker.standard(0).sizes)
        return "tokens" if "tokens" in keys else self._key_of(0)

    @functools.cached_property
    def width(self) -> str | None:
        """The key that sets the last dimension of the first tensor."""
        return self._key_of(-1)

    def _key_of(self, dim: int) -> str | None:
        case = self._maker.standard(0)
        if (before := self._first(case)) is None:
            return None
        for key, size in case.sizes:
            # Halving is the cheaper test, where the generator allows it.
            others = (self._first(case.resized(**{key: n})) for n in (size // 2, size * 2 or 1))
            after = next((tensor for tensor in others if tensor is not None), None)
            if after is not None and after.shape[dim] != before.shape[dim]:
                return key
        return None

    def _first(self, case: Case) -> Tensor | None:
        """The first float tensor that has a dimension, or else the first of any dtype."""
        tensors = [tensor for tensor in tensors_of(self._made(case)).values() if tensor.ndim]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        return next(iter(floats or tensors), None)

    def _generated(self, case: Case) -> int:
        return count_elements(self._made(case))

    def _made(self, case: Case) -> Arguments:
        try:
            return self._maker.make(case)
        except Exception:
            return {}


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _extrapolated(known: dict[int, int], size: int) -> float:
    """The elements at a size beyond the known ones, by a line through the largest two."""
    if len(known) < 2 or size <= max(known):
        return 0
    low, high = sorted(known)[-2:]
    return known[high] + (known[high] - known[low]) * (size - high) / (high - low)
