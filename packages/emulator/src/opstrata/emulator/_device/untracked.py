"""Calls for which devices are not told apart: under opstrata's own tools, and on fake tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opstrata.emulator._device.runtime import Runtime
from opstrata.emulator._runtime.session import unsupported


def call_untracked(state: Runtime, func: Any, args: Any, kwargs: Any) -> Any:
    """Every tensor seems to be on GPU 0, and is really on the backing device."""
    attribute = getattr(getattr(func, "__self__", None), "__name__", None)
    if attribute in ("is_cuda", "is_cpu", "is_meta"):
        return attribute == "is_cuda"
    if attribute == "device":
        return torch.device("cuda", 0)
    try:
        return call_on(state.backing, func, args, kwargs)
    except RuntimeError as error:
        if state.backing.type == "cpu" and _only_the_cpu_refuses(error, func, args, kwargs):
            name = getattr(func, "__name__", func)
            raise unsupported(
                f"torch cannot run {name} on the CPU that emulates the GPU"
            ) from error
        raise


def _only_the_cpu_refuses(error: RuntimeError, func: Any, args: Any, kwargs: Any) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    if "scaled_mm" not in getattr(func, "__name__", ""):
        return False
    # The CPU takes fewer kinds of scale than a GPU does, and the meta device knows them all.
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    try:
        func(*args, **kwargs)
    except RuntimeError:
        return False
    return True


def call_on(backing: torch.device, func: Any, args: Any, kwargs: Any) -> Any:
    """With this device wherever the call names a GPU."""
    if func is Tensor.cuda:
        return args[0].to(backing)

    def backed(value: Any) -> Any:
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return backing if is_gpu or type(value) is int else value

    if "device" in kwargs and func is not torch.device:
        kwargs = {**kwargs, "device": backed(kwargs["device"])}
    if func is Tensor.to:
        args = [backed(argument) for argument in args]
    return func(*args, **kwargs)
