"""The private names of torch that make a replayed launch cheap. Its compiler relies on them too.

Each is tried before it is trusted, and gives way to public calls that cost more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the shapes, strides, dtypes and devices of these."""
    if _guards_see_layouts():
        return _guard_on(tensors)
    expected = list(map(_layout, tensors))
    return lambda *others: list(map(_layout, others)) == expected


def _layout(tensor: Tensor | None) -> tuple[Any, ...]:
    if tensor is None:
        return ()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _guard_on(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


@functools.cache
def _guards_see_layouts() -> bool:
    def make(shape: tuple[int, ...], strides: tuple[int, ...], **options: Any) -> Tensor:
        return torch.empty_strided(shape, strides, **{"device": "cpu", **options})

    try:
        check = _guard_on([make((1, 4), (4, 1))])
        others = (
            make((1, 3), (4, 1)),
            make((1, 4), (8, 1)),
            make((1, 4), (4, 1), dtype=torch.int8),
            make((1, 4), (4, 1), device="meta"),
        )
        return check(make((1, 4), (4, 1))) is True and not any(map(check, others))
    except Exception:
        return False


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes new tensors like this one, which is on the current device of its kind.

    A torch function mode may not see them being made.
    """
    if not _allocates_directly(like.device):
        return public_allocator(like)
    allocate = getattr(_guards, f"_empty_strided_{like.device.type}")
    return functools.partial(allocate, tuple(like.shape), like.stride(), like.dtype)


def public_allocator(like: Tensor) -> Callable[[], Tensor]:
    """Makes new tensors like this one with `torch.empty_strided`, which every mode sees."""
    layout = tuple(like.shape), like.stride()
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


@functools.cache
def _allocates_directly(device: torch.device) -> bool:
    try:
        made = getattr(_guards, f"_empty_strided_{device.type}")((2, 3), (1, 2), torch.int8)
        return _layout(made) == ((2, 3), (1, 2), torch.int8, device)
    except Exception:
        return False


def function_mode_check() -> Callable[[], bool]:
    """A test of whether a torch function mode is active. It says yes if torch cannot tell."""
    return torch._C._is_torch_function_mode_enabled if _sees_function_modes() else lambda: True


@functools.cache
def _sees_function_modes() -> bool:
    try:
        with TorchFunctionMode():
            return torch._C._is_torch_function_mode_enabled() is True
    except Exception:
        return False
