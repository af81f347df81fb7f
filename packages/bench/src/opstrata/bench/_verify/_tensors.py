"""Find, copy and compare the tensors in a call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Arguments = Mapping[str, Any]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each member of nested lists and tuples, named as in `out[1]`."""
    if isinstance(value, list | tuple):
        for index, member in enumerate(value):
            yield from leaves(f"{name}[{index}]", member)
    else:
        yield name, value


def tensors_of(arguments: Arguments) -> dict[str, Tensor]:
    return {
        path: leaf
        for name, value in arguments.items()
        for path, leaf in leaves(name, value)
        if isinstance(leaf, Tensor)
    }


def parameter_of(path: str) -> str:
    return path.partition("[")[0]


def map_tensors(function: Callable[[str, Tensor], Any], arguments: Arguments) -> dict[str, Any]:
    def mapped(path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(path, value)
        if type(value) in (list, tuple):
            return type(value)(mapped(f"{path}[{i}]", member) for i, member in enumerate(value))
        return value

    return {name: mapped(name, value) for name, value in arguments.items()}


def count_elements(arguments: Arguments) -> int:
    return sum(tensor.numel() for tensor in tensors_of(arguments).values())


def is_number_type(dtype: torch.dtype) -> bool:
    """A signed float with one value in each element: not an exponent, and not a packed pair."""
    return dtype.is_floating_point and dtype not in (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


def bits(tensor: Tensor) -> Tensor:
    """A view in which NaN equals NaN, and which every indexing op supports."""
    plain = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return plain.detach().view(_INTEGERS[plain.element_size()])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def distinct(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The tensor, cut to size 1 along each dimension that these strides broadcast."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]


def copy_of(values: Tensor, like: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A copy with the strides of `like`, which by default is `values`."""
    strides = (values if like is None else like).stride()
    copy = values.new_empty_strided(values.shape, strides, dtype=dtype)
    distinct(copy, strides).copy_(distinct(values.detach(), strides))
    return copy


def first_index(mask: Tensor) -> tuple[int, ...]:
    flat, index = int(mask.reshape(-1).to(torch.uint8).argmax()), []
    for size in reversed(mask.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
