"""From a case to the arguments of a call, in one dtype and format."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from opstrata.harness.nesting import (
    Arguments,
    held_by_objects,
    map_tensors,
    parameter_of,
    replaced,
    tensors_of,
)
from opstrata.harness.tensors import copy_of, exact_copies_of, is_number_type, with_nan
from opstrata.signatures import FormatSignature, InputGenerator
from opstrata.verify._assumptions import Assumptions
from opstrata.verify._findings import Invalid
from opstrata.verify._inputs.case import ALL, Case
from opstrata.verify._inputs.example import ExampleInputs, Structure, key_of
from opstrata.verify._inputs.integers import INTEGER_KINDS, with_hard_integers, with_stale_indices
from opstrata.verify._inputs.layouts import is_permitted, needs_packing, suits
from opstrata.verify._inputs.numbers import NUMBER_KINDS, with_hard_numbers
from opstrata.verify._inputs.roles import IntegerRoles, read_roles
from opstrata.verify._inputs.values import STALE, harden, is_positive, refilled
from opstrata.verify._oracle.ignored import ignored_elements
from opstrata.verify._subject import Subject


class CallMaker:
    """Makes the call for any case.

    Args:
        subject: What is called.
        make_generator: Given a case's draw, makes a fresh one whose seed is `seed` plus that.
        shapes: The standard shapes.
        signature: The format to make, if the kernel names formats.
        seed: For the random values.
        assumptions: What every call must meet.
        example: The user's, if there is one.

    Attributes:
        example: That call, just as it lies in memory but on the CPU.
        differentiated: The paths of its tensors that require gradients.
    """

    def __init__(
        self,
        subject: Subject,
        make_generator: Callable[[int], InputGenerator],
        shapes: Sequence[Mapping[str, Any]],
        signature: FormatSignature | None,
        seed: int,
        assumptions: Assumptions,
        example: Arguments | None = None,
    ) -> None:
        self.example = None if example is None else exact_copies_of(example, "cpu")
        self.differentiated = [p for p, t in tensors_of(example or {}).items() if t.requires_grad]
        # Its object may keep the strides of such a tensor, which must therefore stay.
        self._held_by_objects = held_by_objects(example or {})
        self.subject, self.shapes, self.seed, self.assumptions = subject, shapes, seed, assumptions
        self._make_generator, self._signature = make_generator, signature
        self._roles: dict[str, IntegerRoles] = {}

    @functools.cached_property
    def generator(self) -> InputGenerator:
        """The generator of the first draw, for what it declares, such as its size limits."""
        return self._make_generator(0)

    def standard(self, index: int) -> Case:
        """That shape, with the integers that `generate` has defaults for."""
        parameters = inspect.signature(self.generator.generate).parameters.values()
        shape = {**self.shapes[index]}
        shape |= {each.name: each.default for each in parameters if each.name not in shape}
        return Case(tuple((k, v) for k, v in shape.items() if type(v) is int), shape=index)

    def make(self, case: Case) -> dict[str, Any]:
        """The arguments with the case's values, but with the strides that the generator gave.

        Raises:
            Exception: Whatever the generator raises, or Invalid for values that do not suit.
        """
        shape = {**self.shapes[case.shape], **dict(case.sizes)}
        generated = self.subject.bind(self._make_generator(case.draw).generate(**shape))
        arguments = self.subject.bind({**self._in_format(generated), **dict(case.options)})
        for name, value in case.options:
            is_size = name in self._structure.scalars and type(value) is int
            if is_size and value > generated[name]:
                raise Invalid(f"{name} cannot be over the size {generated[name]}")
        for name, kind in case.values:
            if kind == STALE:
                arguments = self._with_stale(case, arguments, name)
            elif kind in INTEGER_KINDS:
                arguments = without_nan(arguments, self.seed)
                roles = self.roles(case)
                arguments = with_hard_integers(self.subject, arguments, roles, name, kind)
            elif kind in NUMBER_KINDS:
                arguments = with_hard_numbers(self.subject, arguments, name, kind)
            else:
                arguments = self._with_hard_floats(case, arguments, name, kind)
        if case.rank:
            arguments = _with_rank(arguments, case.rank)
        tensors = tensors_of(arguments)
        for path, layout in self.layouts(case, arguments).items():
            if layout == "broadcast":
                tensors[path] = tensors[path][:1].expand(tensors[path].shape).contiguous()
        for path, tensor in tensors.items():
            if needs_packing(path, tensor, self.assumptions) and path not in self._held_by_objects:
                tensors[path] = tensor.contiguous()
        return replaced(arguments, tensors)

    def roles(self, case: Case) -> IntegerRoles:
        """What the integers are, at this case's sizes and options."""
        plain = Case(case.sizes, options=case.options, shape=case.shape, draw=case.draw)
        if str(plain) not in self._roles:
            arguments = without_nan(self.make(plain), self.seed)
            self._roles[str(plain)] = read_roles(self.subject, arguments)
        return self._roles[str(plain)]

    def layouts(self, case: Case, arguments: Arguments) -> dict[str, str]:
        """By path, those of the case's layouts that suit the tensor and are not assumed away."""
        layouts = {}
        for name, layout in case.layouts:
            for path, tensor in tensors_of(arguments).items():
                if name not in (ALL, path) or not suits(layout, tensor):
                    continue
                if path in self._held_by_objects:
                    continue
                if is_permitted(layout, path, tensor, self.assumptions):
                    layouts[path] = layout
        return layouts

    @functools.cached_property
    def twins(self) -> dict[str, str]:
        """Where the example passes one tensor again, by path, the place where it first does."""
        first: dict[Hashable, str] = {}
        twins = {}
        for path, tensor in tensors_of(self.example or {}).items():
            view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if tensor.numel() and first.setdefault(view, path) != path:
                twins[path] = first[view]
        return twins

    def dimensions_of(self, key: str) -> list[str]:
        """What a case calls each of the example's dimensions that change with this key."""
        return [key_of(extent) for extent, own in self._structure.keys.items() if own == key]

    def guesses(self) -> list[str]:
        """What an example left open, in words."""
        return list(self._structure.guesses())

    @property
    def _structure(self) -> Structure:
        """What was read from the example. It is empty for a generator."""
        return (
            self.generator.structure if isinstance(self.generator, ExampleInputs) else Structure()
        )

    def is_fixed(self, path: str) -> bool:
        return parameter_of(path) in self.generator.fixed_arguments()

    def read_floats(self, arguments: Arguments) -> list[str]:
        """The float tensors, less those that are only there to be written."""
        tensors, outputs = tensors_of(arguments), self._structure.outputs
        return [p for p, t in tensors.items() if is_number_type(t.dtype) and p not in outputs]

    def changeable(self, arguments: Arguments) -> list[str]:
        """The float tensors whose values may be rescaled."""
        return [path for path in self.read_floats(arguments) if not self.is_fixed(path)]

    def signed(self, arguments: Arguments) -> list[str]:
        """Those that may take any value. One that is all positive may have to be, unless first."""
        tensors, first = tensors_of(arguments), self.read_floats(arguments)[:1]
        return [p for p in self.changeable(arguments) if p in first or not is_positive(tensors[p])]

    def may_be_stale(self, path: str) -> bool:
        """Whether NaN may go into what is ignored of it. A generator can rule that out."""
        declared = self.generator.nonfinite_values()
        return declared is None or any(map(math.isnan, declared.get(parameter_of(path), ())))

    def _with_hard_floats(
        self, case: Case, arguments: Arguments, name: str, kind: str
    ) -> dict[str, Any]:
        chosen = self.signed(arguments) if name == ALL else [name]
        hard = {
            path: harden(tensor, kind, self.seed + case.draw + index)
            for index, (path, tensor) in enumerate(tensors_of(arguments).items())
            if path in chosen
        }
        return replaced(arguments, hard)

    def _with_stale(self, case: Case, arguments: Arguments, name: str) -> dict[str, Any]:
        tensors = tensors_of(arguments)
        if name != ALL and not tensors[name].is_floating_point():
            role = self.roles(case).ranges.get(name)
            is_index = role is not None and role.limits and not role.is_length
            table = with_stale_indices(self.subject, arguments, name) if is_index else None
            stale = {} if table is None else {name: table}
        else:
            stale = {
                path: with_nan(tensors[path], mask)
                for path, mask in ignored_elements(self.subject, arguments).items()
                if name in (ALL, path) and self.may_be_stale(path)
            }
        if not stale:
            raise Invalid(f"the reference ignores no element of {name}")
        return replaced(arguments, stale)

    def _in_format(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A plain generator knows one dtype, so dense roles are cast to those of the signature."""
        for role, format_ in (self._signature or {}).items():
            tensor, dtype = arguments.get(role), format_.storage_dtype
            if isinstance(tensor, Tensor) and format_.scale is None and tensor.dtype != dtype:
                is_same_kind = tensor.is_floating_point() == dtype.is_floating_point
                if is_same_kind and min(tensor.itemsize, dtype.itemsize) > 1:
                    arguments[role] = copy_of(tensor, dtype=dtype)
        return arguments


def without_nan(arguments: Arguments, seed: int) -> dict[str, Any]:
    """With numbers in the unused slots of a cache, so that any slot may be used."""

    def filled(_: str, tensor: Tensor) -> Tensor:
        if not is_number_type(tensor.dtype):
            return tensor
        is_nan = tensor.float().isnan()
        return refilled(tensor, is_nan, seed) if is_nan.any() else tensor

    return map_tensors(filled, arguments)


def _with_rank(arguments: dict[str, Any], rank: str) -> dict[str, Any]:
    """Split or drop a dimension of each tensor that is shaped like the first one."""
    first = next(iter(tensors_of(arguments).values()))
    if rank == "split":
        return map_tensors(
            lambda _, t: t.contiguous().unflatten(-1, (2, -1)) if t.shape == first.shape else t,
            arguments,
        )
    if first.ndim != 2 or not len(first) or (rank == "3d" and len(first) % 2):
        raise Invalid("the first tensor is not a matrix with an even number of rows")

    def reshaped(_: str, tensor: Tensor) -> Tensor:
        if tensor.ndim != 2 or len(tensor) != len(first):
            return tensor
        dense = tensor.contiguous()
        return dense[0] if rank == "1d" else dense.unflatten(0, (2, -1))

    return map_tensors(reshaped, arguments)
