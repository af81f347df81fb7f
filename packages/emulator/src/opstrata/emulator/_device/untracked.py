"""Calls for which devices are not told apart: under opstrata's own tools, and on fake tensors."""

from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._device.runtime import Runtime


def call_untracked(state: Runtime, func: Any, args: Any, kwargs: Any) -> Any:
    """Every tensor seems to be on GPU 0, and is really on the backing device."""
    attribute = getattr(getattr(func, "__self__", None), "__name__", None)
    if attribute in ("is_cuda", "is_cpu", "is_meta"):
        return attribute == "is_cuda"
    if attribute == "device":
        return torch.device("cuda", 0)
    return call_on(state.backing, func, args, kwargs)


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
