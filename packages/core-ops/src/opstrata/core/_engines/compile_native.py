"""Running a `CustomOp`'s `forward_native` through `torch.compile`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opstrata.core._torch import tracing

DynamicDims = dict[str, tuple[int, ...]]  # By the name of a parameter.


def checked_dynamic_dims(
    owner: str, native: Callable[..., Any], given: Mapping[str, int | Sequence[int]]
) -> DynamicDims:
    """Raises TypeError if `given` is malformed, and ValueError for a name that `native` lacks."""
    what = f"{owner}: dynamic_arg_dims"
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict such as {{'x': 0}}, got {given!r}")
    parameters = inspect.signature(native).parameters
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    checked = {}
    for name, dims in given.items():
        if name not in parameters and not takes_any_name:
            raise ValueError(
                f"{what} names {name!r}, but forward_native takes ({', '.join(parameters)})"
            )
        listed = tuple(dims) if isinstance(dims, Sequence) else (dims,)
        if not all(type(dim) is int for dim in listed):
            raise TypeError(f"{what}[{name!r}] must be an int or a list of ints, got {dims!r}")
        checked[name] = listed
    return checked


def call_compiled(
    native: Callable[..., Any],
    dynamic_dims: DynamicDims | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Only the sizes in `dynamic_dims` may vary without a new compilation; with None, all may."""
    # The function is compiled and not the bound method, so that no module is kept alive.
    function = native
    if inspect.ismethod(native):
        function, args = native.__func__, (native.__self__, *args)
    compiled, signature = _compiled(function, all_dynamic=dynamic_dims is None)
    if dynamic_dims:
        arguments = signature.bind(*args, **kwargs).arguments | kwargs
        for name, dims in dynamic_dims.items():
            if isinstance(tensor := arguments.get(name), torch.Tensor):
                _mark_dynamic(f"{name} of {function.__qualname__}", tensor, dims)
    return compiled(*args, **kwargs)


@functools.cache
def _compiled(
    function: Callable[..., Any], all_dynamic: bool
) -> tuple[Callable[..., Any], inspect.Signature]:
    return torch.compile(function, dynamic=all_dynamic), inspect.signature(function)


def _mark_dynamic(what: str, tensor: torch.Tensor, dims: tuple[int, ...]) -> None:
    for dim in dims:
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"dynamic_arg_dims names dimension {dim}, but {what} has shape {list(tensor.shape)}"
            )
        tracing.mark_dynamic(tensor, dim % tensor.ndim)
