"""Let a launcher's own torch calls take huge tensors, by giving results of the right shape only."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.harness.nesting import tensors_in
from opstrata.harness.tensors import untouched
from opstrata.verify import _torch
from opstrata.verify._emulator import OverBudget, view_on_gpu
from opstrata.verify._inputs.layouts import dense_strides, order_of
from opstrata.verify._oracle import aten

MOST_COMPUTED = 2**24  # Elements.
_MOST_OPS = 2_000  # More means a loop over the rows.
_MAKERS = ("empty", "zeros", "ones", "full")


@contextmanager
def skipping_huge_work(most_computed: int) -> Iterator[None]:
    """Within the block, an op on more elements than this gives zeros that take no memory."""
    with _NoHostCopies(), _SkipHugeOps(most_computed):
        yield


class _NoHostCopies(TorchFunctionMode):
    """Raises OverBudget where a huge tensor would become a list or a numpy array."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy) and args[0].numel() > MOST_COMPUTED // 16:
            raise OverBudget
        return func(*args, **(kwargs or {}))


class _SkipHugeOps(_torch.DispatchMode):
    """Runs small ops, and gives zeros of the right shape in place of a huge op's results."""

    def __init__(self, most_computed: int) -> None:
        super().__init__()
        self._most, self._ops = most_computed, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise OverBudget
        is_view = func.is_view or aten.name_of(func) == "_unsafe_view"
        if is_view or _most_elements(args, kwargs) <= self._most:
            return func(*args, **kwargs)
        if _torch.schema_of(func).is_mutable:
            return kwargs.get("out", args[0])
        if (made := _made_directly(aten.name_of(func), args, kwargs, self._most)) is not None:
            return _placed(made, args, kwargs)
        meta_args, meta_kwargs = _torch.tree_map_only(Tensor, _on_meta, (args, kwargs))
        if "device" in kwargs:
            meta_kwargs["device"] = "meta"
        outline = func(*meta_args, **meta_kwargs)
        if all(each.numel() <= self._most for each in tensors_in([args, kwargs, outline])):
            return func(*args, **kwargs)
        return _torch.tree_map_only(
            Tensor,
            lambda t: _placed(untouched(t.shape, t.stride(), t.dtype), args, kwargs),
            outline,
        )


def _placed(result: Tensor, args: Any, kwargs: Any) -> Tensor:
    """On the GPU, if that is where the op would have made it."""
    devices = [kwargs.get("device"), *(tensor.device for tensor in tensors_in(args))]
    device = next((each for each in devices if each is not None), None)
    return result if device is None or device.type != "cuda" else view_on_gpu(result, 0)


def _most_elements(args: Any, kwargs: Any) -> int:
    """No op gives more elements than the product of its tensors' and its whole numbers."""
    factors = [
        each.numel() if isinstance(each, Tensor) else abs(each)
        for each in _torch.tree_leaves((args, kwargs))
        if isinstance(each, Tensor | int)
    ]
    return math.prod(max(factor, 1) for factor in factors)


def _made_directly(name: str, args: Any, kwargs: Any, most_computed: int) -> Tensor | None:
    """A new tensor, without the meta device, whose first use takes seconds of imports."""
    if name.removeprefix("new_").removesuffix("_like") not in _MAKERS:
        return None
    like = args[0] if isinstance(args[0], Tensor) else None
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    if like is not None and name.endswith("_like"):
        is_dense = kwargs.get("memory_format") == torch.contiguous_format
        shape = like.shape
        order = None if is_dense else order_of(like)
    else:
        shape = args[0] if like is None else args[1]
        order = None
    if math.prod(shape) <= most_computed and name.removeprefix("new_") in ("ones", "full"):
        return None
    return untouched(shape, dense_strides(shape, order), dtype)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
