"""Work out from one example call which of its sizes can change, and which must change together.

Dimensions of one size are taken to be the same size, and share a key. The rest is found by trying
other sizes on the reference, or where there is none on the kernel itself.

For `x[4, 64]`, `weight[64]` and `out[4, 32]` the keys are the rows, the width and its half. The
rows can double alone. The other two cannot, and are stuck until the half is tied to the width.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, held_by_objects, replaced, tensors_of
from opstrata.harness.tensors import are_identical, count_elements, is_number_type
from opstrata.verify._inputs.example import ExampleInputs, Structure, Tie, has_pattern, key_of
from opstrata.verify._inputs.maker import without_nan
from opstrata.verify._inputs.roles import extents_of, is_ignored, read_roles
from opstrata.verify._inputs.segments import Extent, Form
from opstrata.verify._inputs.values import refilled
from opstrata.verify._oracle.accidents import watched_results
from opstrata.verify._subject import Subject

_MOST_GUESSES_AT_ROWS = 64
_MOST_GUESSES_AT_TIES = 16
_LARGEST_MATCH_BY_CHANCE = 4  # An int argument up to this may equal a size by chance.
_TOO_LARGE_TO_DOUBLE = 2**21  # Elements.


def with_outputs_cleaned(
    subject: Subject, example: Arguments, seed: int
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The example without what `torch.empty` left in it, and the tensors that are only written."""
    tensors = tensors_of(example)
    outputs = []
    for path, tensor in list(tensors.items()):
        if not subject.writes(path) or not is_number_type(tensor.dtype):
            continue
        everywhere = torch.ones(tensor.shape, dtype=torch.bool)
        fillings = [refilled(tensor, everywhere, seed + draw) for draw in range(2)]
        if subject.reference is not None and _give_the_same(subject, example, path, fillings):
            tensors[path] = fillings[0]
            outputs.append(path)
        elif tensor.float().isnan().any():
            tensors[path] = refilled(tensor, ~tensor.float().isfinite(), seed)
    return replaced(example, tensors), tuple(outputs)


def _give_the_same(subject: Subject, example: Arguments, path: str, values: list[Tensor]) -> bool:
    """Whether the reference's results are the same with either of two values at `path`."""
    first, second = (watched_results(subject, replaced(example, {path: each})) for each in values)
    return first is not None and second is not None and are_identical(first, second)


class ExampleReader:
    """Finds an example's Structure.

    Args:
        subject: What is called.
        example: Its arguments, on the CPU.
        accepts: Says whether a call is valid.
    """

    def __init__(
        self, subject: Subject, example: Arguments, accepts: Callable[[Arguments], bool]
    ) -> None:
        self._subject, self._example, self._accepts = subject, example, accepts
        self._tensors = tensors_of(example)
        self._roles = read_roles(subject, without_nan(example, 0))

    def structure(self) -> Structure:
        if self._subject.reference is None and self._roles.frozen:
            return Structure(roles=self._roles)  # Any size may be what its indices point into.
        return self._with_ties(self._with_rows_apart())

    def _with_rows_apart(self) -> Structure:
        """A batch of 1, or a square, does not show which dimensions count the first's rows."""
        path = self._first_tensor()
        if path is None:
            return self._keyed(rows=[])
        row_count, *other_sizes = self._tensors[path].shape
        if row_count != 1 and row_count not in other_sizes:
            return self._keyed(rows=[])
        for others in itertools.islice(self._guesses_at_rows(path), _MOST_GUESSES_AT_ROWS):
            structure = self._keyed(rows=[(path, 0), *others])
            key = structure.keys[path, 0]
            if self._takes(structure, key, 2 * row_count + 1) or self._can_move(structure, key):
                return structure
        return self._keyed(rows=[])

    def _first_tensor(self) -> str | None:
        """The path of the first one that has rows. Floats come before integers."""
        with_rows = [path for path, tensor in self._tensors.items() if tensor.ndim]
        for path in with_rows:
            if self._tensors[path].is_floating_point():
                return path
        return with_rows[0] if with_rows else None

    def _guesses_at_rows(self, path: str) -> Iterator[Sequence[Extent]]:
        """The other dimensions that may count the same rows, the likeliest set first."""
        first = self._tensors[path]
        alike = [
            (other, dim)
            for (other, dim), size in extents_of(self._example).items()
            if size == len(first) and other != path and dim is not None
        ]
        leading = [(other, dim) for other, dim in alike if dim == 0]
        if len(first) == 1:  # Leaving one out would pass too, by broadcasting.
            for count in reversed(range(len(leading) + 1)):
                yield from itertools.combinations(leading, count)
            return
        yield [(other, dim) for other, dim in leading if self._tensors[other].ndim == first.ndim]
        for count in range(len(alike) + 1):
            yield from itertools.combinations(alike, count)

    def _keyed(self, rows: Sequence[Extent]) -> Structure:
        """With one key for these dimensions, and one for each other size above 1."""
        key_by_size: dict[int | None, str] = {}  # The rows' key is under None.
        keys: dict[Extent, str] = {}
        sizes = {}
        segment_counts = [(path, 0) for group in self._roles.segments for path in group.forms]
        for (path, dim), size in extents_of(self._example).items():
            if dim is None:
                continue
            is_row = (path, dim) in rows
            is_one_segment = size == 1 and (path, dim) in segment_counts
            if size > 1 or is_row or is_one_segment:
                key = key_by_size.setdefault(None if is_row else size, key_of((path, dim)))
                keys[path, dim] = key
                sizes[key] = size
        structure = Structure(sizes, keys, roles=self._roles)
        scalars, ties = self._size_arguments(structure), self._offset_ties(structure)
        return self._with_limits(replace(structure, scalars=scalars, ties=ties))

    def _offset_ties(self, structure: Structure) -> dict[str, Tie]:
        """Offsets are one more than the lengths that go with them."""
        ties = {}
        for group in self._roles.segments:
            offsets_key = lengths_key = None
            for path, form in group.forms.items():
                if form == Form.OFFSETS:
                    offsets_key = structure.keys[path, 0]
                else:
                    lengths_key = structure.keys[path, 0]
            if offsets_key is not None and lengths_key is not None:
                ties[offsets_key] = Tie(lengths_key, offset=1)
        return ties

    def _size_arguments(self, structure: Structure) -> dict[str, tuple[str, ...]]:
        """The int arguments that are a size, or the elements or rows of a tensor."""
        products: list[tuple[str, ...]] = [(key,) for key in structure.sizes]
        for path, tensor in self._tensors.items():
            keys = [structure.keys.get((path, dim)) for dim in range(tensor.ndim)]
            for dims in (keys, keys[:-1], keys[1:]):
                products.append(tuple(key for key in dims if key is not None))
        scalars = {}
        for name, value in self._example.items():
            if type(value) is not int or value < 2 or name in self._roles.maxima:
                continue
            for product in products:
                if math.prod(structure.sizes[key] for key in product) == value:
                    if self._is_size(name, value):
                        scalars[name] = product
                    break
        return scalars

    def _is_size(self, name: str, value: int) -> bool:
        """For an int argument that equals a size, which a small one or a default may by chance."""
        subject, default = self._subject, self._subject.signature.parameters[name].default
        is_default = default is not inspect.Parameter.empty and value == default
        if subject.reference is None:
            return not is_default
        if watched_results(subject, {**self._example, name: value + 1}) is None:
            return True
        if is_default:
            return False
        return value > _LARGEST_MATCH_BY_CHANCE or is_ignored(subject, self._example, name)

    def _with_limits(self, structure: Structure) -> Structure:
        """A mask of infinities can only be cut, and what unknown integers may index must stay."""
        roles = self._roles
        unknown = self._unknown_integers()
        largest = max((int(self._tensors[path].max()) for path in unknown), default=-1)
        has_unknown_limits = bool(roles.frozen) or any(
            role.has_hidden_limit for role in roles.ranges.values()
        )
        least, most = {}, {}
        keys_of_unknown = {key for (path, _), key in structure.keys.items() if path in unknown}
        for key, size in structure.sizes.items():
            if key in keys_of_unknown:
                continue
            if has_unknown_limits:
                least[key] = size
            elif largest < size:
                least[key] = largest + 1
        kept = {*roles.frozen, *held_by_objects(self._example)}  # An object may note its sizes.
        for (path, _), key in structure.keys.items():
            if path in kept:
                least[key] = structure.sizes[key]
            if path in kept or has_pattern(self._tensors[path]):
                most[key] = structure.sizes[key]
        return replace(structure, least=least, most=most)

    def _unknown_integers(self) -> list[str]:
        """The paths of the integer tensors that no size is known to bound."""
        roles = self._roles
        unknown = list(roles.frozen)
        unknown += [path for path, role in roles.ranges.items() if not role.limits]
        unknown += [group.path for group in roles.segments if group.total is None]
        return unknown

    def _with_ties(self, structure: Structure) -> Structure:
        """Sizes that cannot change alone, such as a width and its half, may change together."""
        free = [key for key in structure.shape if key not in structure.most]
        stuck = [key for key in free if not self._can_move(structure, key)]
        for key in list(stuck):
            if key not in stuck:
                continue
            guesses = self._guesses_at_ties(structure, key, stuck)
            for tied in itertools.islice(guesses, _MOST_GUESSES_AT_TIES):
                if self._can_move(tied, key):
                    structure = tied
                    stuck = [each for each in stuck if each != key and each not in tied.ties]
                    break
        return self._held_back(structure, stuck)

    def _guesses_at_ties(
        self, structure: Structure, key: str, stuck: list[str]
    ) -> Iterator[Structure]:
        """The structure with each set of stuck keys tied to this one, the smallest set first."""
        ties = _possible_ties(structure, key, stuck)
        for count in range(1, len(ties) + 1):
            for chosen in itertools.combinations(ties, count):
                yield replace(structure, ties={**dict(chosen), **structure.ties})

    def _held_back(self, structure: Structure, stuck: list[str]) -> Structure:
        """With limits on the keys that no tie has freed."""
        least, most = dict(structure.least), dict(structure.most)
        for key in stuck:
            if self._subject.reference is not None:
                # The reference will refuse what is wrong, but would broadcast a size of 1.
                least[key] = max(least.get(key, 0), min(2, structure.sizes[key]))
            elif _possible_ties(structure, key, stuck):
                # A fault may only mean that the call was wrong. With no other size it cannot.
                least[key] = most[key] = structure.sizes[key]
        return replace(structure, least=least, most=most)

    def _can_move(self, structure: Structure, key: str) -> bool:
        """Whether the call stays valid when this size alone changes, with those tied to it."""
        size = structure.sizes[key]
        if count_elements(self._example) > _TOO_LARGE_TO_DOUBLE and size > 3:
            return self._takes(structure, key, size // 2)
        # A kernel does not notice a tensor that is too large, and so must take a smaller one too.
        if self._subject.reference is None and size % 2 == 0:
            if not self._takes(structure, key, size // 2):
                return False
        return self._takes(structure, key, 2 * size)

    def _takes(self, structure: Structure, key: str, size: int) -> bool:
        """Whether the example is a valid call with this key at this size."""
        try:
            generator = ExampleInputs(self._example, structure, seed=0, redraws=False)
            arguments = generator.generate(**{key: size})
        except ValueError:
            return False
        return self._accepts(arguments)


def _possible_ties(structure: Structure, key: str, others: list[str]) -> list[tuple[str, Tie]]:
    """The keys that may follow this one: a multiple, a part or one more, and in other tensors."""
    own = {path for (path, _), each in structure.keys.items() if each == key}
    size = structure.sizes[key]
    ties = []
    for other in others:
        if any(path in own for (path, _), each in structure.keys.items() if each == other):
            continue
        other_size = structure.sizes[other]
        if abs(other_size - size) == 1:
            ties.append((other, Tie(key, offset=other_size - size)))
        if other_size % size == 0 or size % other_size == 0:
            ties.append((other, Tie(key, Fraction(other_size, size))))
    return ties
