"""Keep the emulation on in the parts of autograd that run outside any Python call's sight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._device import aten, storages
from opstrata.emulator._device.calls import GpuMode, call_custom
from opstrata.emulator._device.execution import place_early
from opstrata.emulator._device.runtime import runtime
from opstrata.emulator._runtime.session import current_runtime


def autograd_patches() -> list[Patch]:
    """The private functions that start the engine, and that install `saved_tensors_hooks`."""
    run = torch.autograd.graph._engine_run_backward
    push = torch._C._autograd._push_saved_tensors_default_hooks

    def push_hooks(pack: Callable[[Tensor], Any], *rest: Any, **options: Any) -> None:
        push(_with_mode(pack), *rest, **options)

    return [
        (torch.autograd, "_engine_run_backward", _emulating(run)),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", push_hooks),
    ]


def _with_mode(pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """It is called in the middle of an op, and checkpointing asks it for the tensor's device."""

    def pack_with_mode(tensor: Tensor) -> Any:
        place_early(tensor)
        with GpuMode():
            return pack(tensor)

    return pack_with_mode


def _emulating(real: Callable[..., Any]) -> Callable[..., Any]:
    """`backward()` is a torch function, so the mode is off by the time that the engine starts."""

    def run(roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        state = current_runtime()
        if state is None or not state.tracks_devices:
            with GpuMode():
                return real(roots, gradients, *args, **kwargs)
        places = [storages.device_of(root) if isinstance(root, Tensor) else None for root in roots]
        gradients = tuple(map(_placed, gradients, places))
        device = next((place for place in places if place is not None), None)
        aten.Backward.passes_running += 1
        try:
            with GpuMode(), aten.Backward(device, call_custom), aten.in_function(False):
                return real(roots, gradients, *args, **kwargs)
        finally:
            aten.Backward.passes_running -= 1

    return run


def _placed(gradient: Tensor | None, device: int | None) -> Tensor | None:
    """torch made the gradient of a loss, which is 1, while the mode was off."""
    if gradient is None or device is None or storages.device_of(gradient) is not None:
        return gradient
    copy = gradient.clone()
    if (storage := storages.storage_of(copy)) is not None:
        storages.place(storage, device, is_pooled=runtime().capture_on(device) is not None)
    return copy
