"""Argument checks. They read no values, so they cost no synchronisation and can be traced."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INDICES = (torch.int32, torch.int64)


def expect(
    op: str,
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise ValueError unless the tensor has one of these dtypes, this shape and this device.

    A string in `shape` names a dimension of any size. None means `[..., width]`.
    """
    if tensor.dtype not in dtypes:
        wanted = " or ".join(dict.fromkeys(_short(dtype) for dtype in dtypes))
        found = _short(tensor.dtype)
        raise ValueError(f"opstrata::{op}: {name} must be {wanted}, got {found}; cast it")
    if device is not None and tensor.device != device:
        raise ValueError(
            f"opstrata::{op}: {name} must be on {device}, with the other tensors, "
            f"but is on {tensor.device}; move it"
        )
    sizes = tensor.shape
    if shape is None:
        if len(sizes) == 0:
            refuse_shape(op, name, tensor, "[..., width]")
        return
    if len(sizes) != len(shape):
        refuse_shape(op, name, tensor, spelled(shape))
    for dim, size in enumerate(shape):
        if type(size) is not str and size != sizes[dim]:
            refuse_shape(op, name, tensor, spelled(shape))


def expect_scale(op: str, name: str, scale: Tensor, device: torch.device) -> None:
    """Raise ValueError unless it is one float32 element on this device."""
    expect(op, name, scale, (torch.float32, torch.float64), scale.shape, device)
    if scale.shape not in ((), (1,)):
        refuse_shape(op, name, scale, "[] or [1]")


def refuse_shape(op: str, name: str, tensor: Tensor, expected: str) -> NoReturn:
    found = spelled(tensor.shape)
    raise ValueError(f"opstrata::{op}: {name} must have shape {expected}, got {found}")


def refuse_option(op: str, name: str, value: object, expected: str) -> NoReturn:
    raise ValueError(f"opstrata::{op}: {name} must be {expected}, got {value!r}")


def spelled(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(str(size) for size in shape)}]"


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
