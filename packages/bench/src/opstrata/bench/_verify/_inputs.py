"""From a case to an op's arguments, in one dtype and format."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify._case import ALL, Case
from opstrata.bench._verify._layouts import suits
from opstrata.bench._verify._subject import Subject
from opstrata.bench._verify._tensors import (
    Arguments,
    copy_of,
    is_number_type,
    map_tensors,
    parameter_of,
    tensors_of,
)
from opstrata.bench._verify._values import harden, is_positive
from opstrata.signatures import FormatSignature, InputGenerator


@dataclass(frozen=True)
class Inputs:
    """`generator(draw)` gives a fresh generator, whose seed is `seed + draw`."""

    subject: Subject
    generator: Callable[[int], InputGenerator]
    shapes: Sequence[Mapping[str, Any]]
    signature: FormatSignature | None
    seed: int

    @cached_property
    def hooks(self) -> InputGenerator:
        return self.generator(0)

    def standard(self, index: int) -> Case:
        """That shape, with the integers that `generate` has defaults for."""
        parameters = inspect.signature(self.hooks.generate).parameters.values()
        shape = {**self.shapes[index]}
        shape |= {p.name: p.default for p in parameters if p.name not in shape}
        return Case(tuple((k, v) for k, v in shape.items() if type(v) is int), shape=index)

    def make(self, case: Case) -> dict[str, Any]:
        """The arguments with the case's values, but with the strides that the generator gave."""
        shape = {**self.shapes[case.shape], **dict(case.sizes)}
        arguments = self._in_format(self.subject.bind(self.generator(case.draw).generate(**shape)))
        arguments = self.subject.bind({**arguments, **dict(case.options)})
        for name, kind in case.values:
            chosen = self.signed(arguments) if name == ALL else [name]
            changed = {
                path: harden(tensor, kind, self.seed + case.draw + index)
                for index, (path, tensor) in enumerate(tensors_of(arguments).items())
                if path in chosen
            }
            arguments = map_tensors(changed.get, arguments)
        if case.rank:
            arguments = _with_rank(arguments, case.rank)
        repeated = [
            p for p, layout in self.layouts(case, arguments).items() if layout == "broadcast"
        ]
        return map_tensors(
            lambda path, t: t[:1].expand(t.shape).contiguous() if path in repeated else t, arguments
        )

    def layouts(self, case: Case, arguments: Arguments) -> dict[str, str]:
        return {
            path: layout
            for name, layout in case.layouts
            for path, tensor in tensors_of(arguments).items()
            if name in (ALL, path) and suits(layout, tensor)
        }

    def changeable(self, arguments: Arguments) -> list[str]:
        fixed = self.hooks.fixed_arguments()
        return [
            path
            for path, tensor in tensors_of(arguments).items()
            if is_number_type(tensor.dtype) and parameter_of(path) not in fixed
        ]

    def signed(self, arguments: Arguments) -> list[str]:
        """Those that may take any value. One that is all positive may have to be, unless first."""
        tensors = tensors_of(arguments)
        first = next((path for path, t in tensors.items() if t.is_floating_point()), None)
        return [p for p in self.changeable(arguments) if p == first or not is_positive(tensors[p])]

    def _in_format(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A plain generator knows one dtype, so dense roles are cast to those of the signature."""
        for role, format_ in (self.signature or {}).items():
            tensor, dtype = arguments.get(role), format_.storage_dtype
            if isinstance(tensor, Tensor) and format_.scale is None and tensor.dtype != dtype:
                alike = tensor.is_floating_point() == dtype.is_floating_point
                if alike and min(tensor.itemsize, dtype.itemsize) > 1:
                    arguments[role] = copy_of(tensor, dtype=dtype)
        return arguments


def _with_rank(arguments: dict[str, Any], rank: str) -> dict[str, Any]:
    """Split or drop the first dimension of each tensor that is shaped like the first one."""
    tensors = tensors_of(arguments)
    first = next(iter(tensors.values()))
    if first.ndim != 2 or not len(first) or (rank == "3d" and len(first) % 2):
        raise ValueError("the first tensor is not a matrix with an even number of rows")

    def reshaped(path: str, tensor: Tensor) -> Tensor:
        if tensor.ndim != 2 or len(tensor) != len(first):
            return tensor
        dense = tensor.contiguous()
        return dense[0] if rank == "1d" else dense.unflatten(0, (2, -1))

    return map_tensors(reshaped, arguments)


def fingerprint(arguments: Arguments) -> str:
    return repr(map_tensors(lambda _, tensor: (tensor.dtype, tensor.shape), arguments))


def describe(arguments: Arguments) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if not isinstance(value, Tensor):
            return repr(value)
        strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"

    return ", ".join(f"{name}={text(value)}" for name, value in arguments.items())


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)
