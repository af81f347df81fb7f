"""A generator made from one example call."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, replaced, tensors_of
from opstrata.harness.tensors import bits, copy_of, is_number_type
from opstrata.harness.text import listed
from opstrata.signatures import InputGenerator
from opstrata.verify._inputs.integers import is_sorted, made_consistent
from opstrata.verify._inputs.layouts import dense_strides, order_of
from opstrata.verify._inputs.roles import IntegerRoles, Range, extents_of
from opstrata.verify._inputs.segments import Extent, Form, rescaled


@dataclass(frozen=True)
class Tie:
    """A size that follows another: it is `ratio` times that one, plus `offset`."""

    leader: str
    ratio: Fraction = Fraction(1)
    offset: int = 0

    def size(self, sizes: Mapping[str, int]) -> int:
        size = sizes[self.leader] * self.ratio + self.offset
        if size.denominator != 1 or size < 0:
            raise ValueError(f"{self.leader} must be a multiple of {self.ratio.denominator}")
        return int(size)


@dataclass(frozen=True)
class Structure:
    """Which sizes of an example can change, and what changes with them.

    Attributes:
        sizes: The example's own value of each size, by a key such as "x_dim0".
        keys: The key of each dimension that has one.
        ties: The keys that follow others.
        scalars: The int arguments that are sizes, each with the keys whose product it is.
        least: The least value of some keys.
        most: The greatest value of some keys.
        roles: What its integer tensors are.
        outputs: The tensors whose values the reference does not read.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    keys: Mapping[Extent, str] = field(default_factory=dict)
    ties: Mapping[str, Tie] = field(default_factory=dict)
    scalars: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    least: Mapping[str, int] = field(default_factory=dict)
    most: Mapping[str, int] = field(default_factory=dict)
    roles: IntegerRoles = field(default_factory=IntegerRoles)
    outputs: tuple[str, ...] = ()

    @property
    def shape(self) -> dict[str, int]:
        """The keys that a case may set."""
        return {key: size for key, size in self.sizes.items() if key not in self.ties}

    def guesses(self) -> Iterator[str]:
        """What the example left open, in words. A failure may come from a wrong guess."""
        for key, size in self.sizes.items():
            paths = [path for (path, _), own in self.keys.items() if own == key]
            if size == 1 and len(paths) > 1:
                yield (
                    f"{listed(paths)} have one row in the example, and were taken to grow "
                    "together; if one of them is broadcast, give an example with more rows"
                )


class ExampleInputs(InputGenerator):
    """The example at other sizes. New floats are drawn from its own, and new integers fit in.

    With `redraws`, values are new even at the example's own sizes.
    """

    def __init__(self, example: Arguments, structure: Structure, seed: int, redraws: bool) -> None:
        super().__init__("", "", torch.float32, {}, device="cpu", seed=seed)
        self.structure = structure
        self._example, self._redraws = example, redraws
        self._tensors, self._extents = tensors_of(example), extents_of(example)
        self._own_sizes = {key_of(extent): size for extent, size in self._extents.items()}

    def fixed_arguments(self) -> Collection[str]:
        structure = self.structure
        return (*structure.scalars, *structure.roles.maxima, *structure.roles.caps)

    def generate(self, **given: int) -> dict[str, Any]:
        extents, roles = self._extents_for(given), self.structure.roles
        made: dict[str, Tensor] = {}
        for group in roles.segments:
            counts = {
                extents[path, 0] - (1 if form == Form.OFFSETS else 0)
                for path, form in group.forms.items()
            }
            if len(counts) > 1 or min(counts) < 1:
                raise ValueError(f"{', '.join(group.forms)} must describe the same segments")
            total = None if group.total is None else extents[group.total]
            lengths = rescaled(group.lengths(self._tensors), counts.pop(), total)
            made |= group.written(lengths, self._tensors)
        for path, tensor in self._tensors.items():
            shape = [extents[path, dim] for dim in range(tensor.ndim)]
            if path in roles.ranges:
                made[path] = self._integers(tensor, shape, roles.ranges[path], extents)
            elif path not in made:
                made[path] = self._data(tensor, shape, is_frozen=path in roles.frozen)
        scalars = {name: extents[name, None] for name in self.structure.scalars}
        return made_consistent(replaced(self._example, made) | scalars, roles)

    def _extents_for(self, given: Mapping[str, int]) -> dict[Extent, int]:
        structure = self.structure
        # A dimension that follows another's key can also be set apart, by its own name.
        followers = {key_of(e): e for e, key in structure.keys.items() if key_of(e) != key}
        for name, size in given.items():
            key = structure.keys[followers[name]] if name in followers else name
            if key not in structure.sizes and size != self._own_sizes.get(key):
                others = ", ".join(structure.shape) or "none"
                raise TypeError(f"the example has no size {key} that can change; it has {others}")
            if not structure.least.get(key, 0) <= size <= structure.most.get(key, size):
                raise ValueError(f"{name} cannot be {size} in a call like the example")
        apart = {followers[name]: size for name, size in given.items() if name in followers}
        sizes = {**structure.sizes, **given}
        extents = self._extents_at(sizes, given)
        for path, role in structure.roles.ranges.items():
            if not role.may_repeat:
                count = math.prod(extents[path, dim] for dim in range(self._tensors[path].ndim))
                sizes |= self._room_for(count, role, extents)
        return self._extents_at(sizes, given) | apart

    def _extents_at(self, sizes: Mapping[str, int], given: Collection[str]) -> dict[Extent, int]:
        structure = self.structure
        sizes = dict(sizes)
        for key, tie in structure.ties.items():
            if key not in given:
                sizes[key] = tie.size(sizes)
        extents = self._extents | {extent: sizes[key] for extent, key in structure.keys.items()}
        for name, keys in structure.scalars.items():
            extents[name, None] = math.prod(sizes[key] for key in keys)
        return extents

    def _room_for(self, count: int, role: Range, extents: Mapping[Extent, int]) -> dict[str, int]:
        """Sizes at which so many distinct indices fit, such as a cache with more pages."""
        sizes = {}
        for leading, *others in role.limits:
            page = math.prod(extents[extent] for extent in others)
            key = self.structure.keys.get(leading)
            if leading[1] == 0 and key is not None and 0 < extents[leading] * page < count:
                if key not in self.structure.most:
                    sizes[key] = math.ceil(count / page) + 1
        return sizes

    def _data(self, tensor: Tensor, shape: list[int], is_frozen: bool) -> Tensor:
        is_same_shape = shape == list(tensor.shape)
        if is_frozen or has_pattern(tensor) or (is_same_shape and not self._redraws):
            return copy_of(tensor[tuple(map(slice, shape))])
        pool = bits(tensor).flatten()
        if is_number_type(tensor.dtype):
            is_number = ~tensor.float().isnan().flatten()
            if is_number.any():
                pool = pool[is_number]
        drawn = pool[torch.randint(len(pool), shape, generator=self.rng)].view(tensor.dtype)
        return tensor.new_empty_strided(shape, dense_strides(shape, order_of(tensor))).copy_(drawn)

    def _integers(
        self, tensor: Tensor, shape: list[int], role: Range, extents: Mapping[Extent, int]
    ) -> Tensor:
        top, own_top = role.top(extents), role.top(self._extents)
        is_unchanged = shape == list(tensor.shape) and top == own_top
        if is_unchanged and (not self._redraws or top is None):
            return copy_of(tensor)
        repeated = tiled(tensor.long(), shape)
        if top is None or own_top is None:
            if not role.may_repeat and repeated.numel() > tensor.numel():
                raise ValueError("there is no telling which further indices are valid")
            values = repeated
        elif role.is_length:
            values = self._lengths(repeated, top, own_top)
        else:
            values = self._indices(tensor, shape, top, role.may_repeat)
            if tensor.ndim == 1:  # Padding in a table may depend on the lengths of its rows.
                values = values.where(repeated >= 0, repeated)
        return (values.sort().values if is_sorted(tensor) else values).to(tensor.dtype)

    def _lengths(self, lengths: Tensor, top: int, own_top: int) -> Tensor:
        """In proportion to the limit. None becomes 0 that was not."""
        if top < 1:
            raise ValueError("there is no room for a length")
        if self._redraws:
            scaled = torch.randint(1, top + 1, lengths.shape, generator=self.rng)
        else:
            scaled = (lengths * top // own_top).clamp(1, top)
        return scaled.where(lengths > 0, lengths)

    def _indices(self, tensor: Tensor, shape: list[int], top: int, may_repeat: bool) -> Tensor:
        """Distinct if there is room, or else within each row, if they are so in the example."""
        count = math.prod(shape)
        if count <= top + 1 and (not may_repeat or len(tensor.unique()) == tensor.numel()):
            return torch.randperm(top + 1, generator=self.rng)[:count].view(shape)
        if not may_repeat or top < 0:
            raise ValueError(f"there is no room for {count} distinct indices")
        if tensor.ndim < 2 or (tensor.sort().values.diff() == 0).any():
            return torch.randint(top + 1, shape, generator=self.rng)
        if shape[-1] > top + 1:
            raise ValueError(f"there is no room for {shape[-1]} distinct indices in a row")
        starts = torch.randint(top + 1, (*shape[:-1], 1), generator=self.rng)
        return (starts + torch.randperm(top + 1, generator=self.rng)[: shape[-1]]) % (top + 1)


def key_of(extent: Extent) -> str:
    """What a case calls a size, after the first dimension that has it."""
    path, dim = extent
    return re.sub(r"\W", "", path) + f"_dim{dim}"


def has_pattern(tensor: Tensor) -> bool:
    """Whether its values cannot be drawn anew: it is empty, or a mask made of infinities."""
    if tensor.is_complex() or not tensor.numel():
        return True
    return is_number_type(tensor.dtype) and bool(tensor.float().isinf().any())


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeated or cut along each dimension, to this shape."""
    for dim, size in enumerate(shape):
        tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    return tensor


class ReadyCalls(InputGenerator):
    """Calls that someone else makes, such as those of a workload."""

    def __init__(self, makers: Sequence[Callable[[], dict[str, Any]]]) -> None:
        super().__init__("", "", torch.float32, {}, device="cpu")
        self._makers = makers

    def generate(self, call: int) -> dict[str, Any]:
        return self._makers[call]()
