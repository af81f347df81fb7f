"""Work out what a call's integers are, by changing them and watching the reference."""

import functools
import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import Results, are_identical
from opstrata.verify._inputs.segments import Extent, Segments, find_segments
from opstrata.verify._oracle.accidents import Accidents, watched_results
from opstrata.verify._subject import Subject

IGNORE_INDEX = -100  # torch's. Anything lower is data, such as packed weights.
_LARGEST_LIMIT = 2**21
LARGE_COUNT = 1100
_MOST_COUNTS = 64  # In one tensor, for all of them to be tried so large.

Product = tuple[Extent, ...]


@dataclass(frozen=True)
class Range:
    """The values that a tensor of indices or lengths may take.

    Attributes:
        limits: The products of sizes that they may be held below. Several can fit one call, and
            none fits integers such as positions, which the reference takes at any size.
        is_length: Whether the limit itself is a valid value.
        may_repeat: Whether two rows may hold the same value.
        has_hidden_limit: Whether there is a limit, though no size of the call explains it.
        is_count: Whether they have no limit, and say how large a result is.
    """

    limits: tuple[Product, ...]
    is_length: bool
    may_repeat: bool
    has_hidden_limit: bool = False
    is_count: bool = False

    def top(self, extents: Mapping[Extent, int]) -> int | None:
        """The largest valid value at these sizes, if there is one."""
        if not self.limits:
            return None
        limit = min(math.prod(extents[each] for each in product) for product in self.limits)
        return limit if self.is_length else limit - 1


@dataclass(frozen=True)
class IntegerRoles:
    """What each integer tensor of a call is. One that is named nowhere here is plain data.

    Attributes:
        ranges: The indices and lengths, by path.
        segments: The groups that cut a packed dimension.
        frozen: Those that are tied to others in a way that is not understood, and must stay.
        orders: Pairs of lengths, by path, of which the first is nowhere above the second.
        maxima: The int arguments, such as `max_seqlen`, that are the longest of some lengths.
        caps: The int arguments that the reference ignores, and that some lengths are all below.
    """

    ranges: Mapping[str, Range] = field(default_factory=dict)
    segments: tuple[Segments, ...] = ()
    frozen: tuple[str, ...] = ()
    orders: tuple[tuple[str, str], ...] = ()
    maxima: Mapping[str, str] = field(default_factory=dict)
    caps: Mapping[str, str] = field(default_factory=dict)

    def lengths(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each set of lengths, by the path that names it."""
        found = {group.path: group.lengths(tensors) for group in self.segments}
        return found | {p: tensors[p].long() for p, role in self.ranges.items() if role.is_length}


def extents_of(arguments: Arguments) -> dict[Extent, int]:
    """Each dimension of each tensor, and each int argument."""
    extents: dict[Extent, int] = {
        (path, dim): size
        for path, tensor in tensors_of(arguments).items()
        for dim, size in enumerate(tensor.shape)
    }
    return extents | {(name, None): v for name, v in arguments.items() if type(v) is int}


def structural_integers(subject: Subject, arguments: Arguments) -> dict[str, Tensor]:
    """The tensors that may be indices, lengths or offsets: not outputs, and not quantised data."""
    return {
        path: tensor
        for path, tensor in tensors_of(arguments).items()
        if tensor.dtype in (torch.int32, torch.int64)
        and tensor.numel() > 0
        and not subject.writes(path)
        and int(tensor.min()) >= IGNORE_INDEX
    }


def is_ignored(subject: Subject, arguments: Arguments, name: str) -> bool:
    """Whether the reference gives the same for other values of this int argument."""
    usual, value = watched_results(subject, arguments), arguments[name]
    others = (watched_results(subject, {**arguments, name: n}) for n in (value + 1, value // 2))
    return all(_same(usual, other) for other in others)


def read_roles(subject: Subject, arguments: Arguments) -> IntegerRoles:
    """For a call with no NaN in it."""
    integers = structural_integers(subject, arguments)
    if not integers:
        return IntegerRoles()
    # On a GPU, an index out of range in the reference would end the process's use of it.
    can_probe = subject.reference is not None and not subject.runs_reference_on_real_gpu
    usual = watched_results(subject, arguments) if can_probe else None
    if usual is None:
        return IntegerRoles(frozen=tuple(integers))

    extents, tensors = extents_of(arguments), tensors_of(arguments)
    totals = {e: n for e, n in extents.items() if e[1] in (0, None) or not _is_last(e, tensors)}
    vectors = {path: tensor for path, tensor in integers.items() if tensor.ndim == 1}
    segments = tuple(find_segments(vectors, totals))
    ranges = {}
    for path in integers:
        if any(path in group.forms for group in segments):
            continue
        probe = _Probe(subject, arguments, path)
        if _same(usual, probe.filled_with(0)) and _same(usual, probe.filled_with(1)):
            if len(integers) > 1:  # The kernel may read it in place of those that it follows from.
                return IntegerRoles(frozen=tuple(integers))
        ranges[path] = probe.range()

    lengths = IntegerRoles(ranges, segments).lengths(tensors)
    if _has_sum(lengths, integers):
        return IntegerRoles(frozen=tuple(integers))
    orders = tuple(
        (low, high)
        for low, high in itertools.permutations(lengths, 2)
        if lengths[low].shape == lengths[high].shape and (lengths[low] <= lengths[high]).all()
    )
    maxima, caps = _bounding_arguments(subject, arguments, lengths, ranges)
    return IntegerRoles(ranges, segments, (), orders, maxima, caps)


def _is_last(extent: Extent, tensors: Mapping[str, Tensor]) -> bool:
    return extent[1] == tensors[extent[0]].ndim - 1


def _has_sum(lengths: Mapping[str, Tensor], integers: Mapping[str, Tensor]) -> bool:
    """Whether one vector is the sum of two others, as in prefix + extension = sequence."""
    vectors = {path: tensor.long() for path, tensor in integers.items()} | dict(lengths)
    for a, b, total in itertools.permutations(vectors.values(), 3):
        if a.shape == b.shape == total.shape and a.any() and b.any() and (a + b == total).all():
            return True
    return False


def _bounding_arguments(
    subject: Subject,
    arguments: Arguments,
    lengths: Mapping[str, Tensor],
    ranges: Mapping[str, Range],
) -> tuple[dict[str, str], dict[str, str]]:
    """The `maxima` and the `caps` of IntegerRoles."""
    maxima, caps = {}, {}
    sizes = {size for (_, dim), size in extents_of(arguments).items() if dim is not None}
    for name, value in arguments.items():
        is_required = subject.signature.parameters[name].default is inspect.Parameter.empty
        if type(value) is not int or not lengths:
            continue
        longest = {path: int(each.max()) for path, each in lengths.items()}
        equal = [path for path, most in longest.items() if most == value]
        below = [path for path, most in longest.items() if most < value]
        if equal and not (equal[0] in ranges and value in sizes):
            maxima[name] = equal[0]
        elif below and is_required and value not in sizes and is_ignored(subject, arguments, name):
            caps[name] = max(below, key=longest.__getitem__)
    return maxima, caps


def _same(first: Results | None, second: Results | None) -> bool:
    return first is not None and second is not None and are_identical(first, second)


class _Probe:
    """Runs the reference with one integer tensor changed."""

    def __init__(self, subject: Subject, arguments: Arguments, path: str) -> None:
        self._subject, self._arguments, self._path = subject, arguments, path
        self._tensor = tensors_of(arguments)[path]
        self.filled_with = functools.cache(self._filled_with)

    def _filled_with(self, value: int) -> Results | None:
        return self._run(torch.full_like(self._tensor, value))

    def _run(self, tensor: Tensor, accidents: Accidents | None = None) -> Results | None:
        arguments = replaced(self._arguments, {self._path: tensor})
        return watched_results(self._subject, arguments, accidents)

    def range(self) -> Range:
        """Its limit is the least size past which the reference refuses, or no longer reacts."""
        at, candidates = self.filled_with, self._candidate_limits()
        for size in sorted(candidates):
            if not self._reacts_to(size + 1):
                return self._range_up_to(size, tuple(candidates[size]))
            if size > LARGE_COUNT and _shapes(at(size)) != _shapes(at(size + 1)):
                break  # Each further try would give a larger result.
        if self._tensor.numel() <= _MOST_COUNTS and at(LARGE_COUNT + 1) is not None:
            if _shapes(at(LARGE_COUNT)) != _shapes(at(LARGE_COUNT + 1)):
                return Range((), is_length=False, may_repeat=True, is_count=True)
        return Range((), is_length=False, may_repeat=self._may_repeat(None))

    def _range_up_to(self, size: int, limits: tuple[Product, ...]) -> Range:
        """A length counts up to `size` itself, and an index up to the value before it."""
        at = self.filled_with
        # An index that is skipped gives what -1 does, and no length does that but 0.
        if self._reacts_to(size) and (not _same(at(size), at(-1)) or _same(at(0), at(-1))):
            return Range(limits, is_length=True, may_repeat=True)
        ends_before_size = self._reacts_to(size - 1) and size > int(self._tensor.max())
        if ends_before_size or self._is_skipped(size):
            return Range(limits, is_length=False, may_repeat=self._may_repeat(size))
        return Range((), is_length=False, may_repeat=self._may_repeat(None), has_hidden_limit=True)

    def _reacts_to(self, value: int) -> bool:
        """Whether the reference takes this value, and gives other results than for one less."""
        at = self.filled_with
        return at(value) is not None and not _same(at(value), at(value - 1))

    def _is_skipped(self, size: int) -> bool:
        """Whether `size` is padding, as it is in a table of tokens padded with the vocabulary."""
        at = self.filled_with
        return _same(at(size), at(-1)) and not _same(at(size), at(size - 1))

    def _candidate_limits(self) -> dict[int, list[Product]]:
        """Any size; a cache's pages times their size; a table's width times a page's size."""
        tensors, extents = tensors_of(self._arguments), extents_of(self._arguments)
        extents = {extent: size for extent, size in extents.items() if extent[0] != self._path}
        inner = [e for e in extents if e[1] != 0]
        products: list[Product] = [(extent,) for extent in extents]
        for path, tensor in tensors.items():
            if path == self._path or tensor.ndim < 2:
                continue
            products += [((path, 0), extent) for extent in inner if extent[0] == path]
            if tensor.ndim == 2 and not tensor.is_floating_point():
                products += [((path, 1), extent) for extent in inner if extent[0] != path]
        candidates: dict[int, list[Product]] = {}
        for product in dict.fromkeys(products):
            size = math.prod(extents[extent] for extent in product)
            if max(int(self._tensor.max()), 2) <= size <= _LARGEST_LIMIT:
                candidates.setdefault(size, []).append(product)
        return candidates

    def _may_repeat(self, limit: int | None) -> bool:
        """Two rows that write to one place race, unless they add up."""
        values = self._tensor[self._tensor > 0]  # Tables are often padded with 0.
        if self._tensor.ndim == 1:
            values = self._tensor[self._tensor >= 0]
        if len(values.unique()) < len(values):
            return True
        if self._tensor.numel() == limit:  # A permutation.
            return False
        accidents = Accidents()
        repeated = torch.atleast_1d(self._tensor)[:1].expand_as(torch.atleast_1d(self._tensor))
        if self._run(repeated.reshape(self._tensor.shape), accidents) is None:
            return False
        return not accidents.overwrites and (accidents.accumulates or not self._subject.mutated)


def _shapes(results: Results | None) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(results or {}).values()]
