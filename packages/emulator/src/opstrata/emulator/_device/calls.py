"""The function mode through which each torch call passes while a GPU is emulated."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.emulator._device import aten, storages, torch_private
from opstrata.emulator._device.methods import getter
from opstrata.emulator._device.placement import call_tracked, tensors_in
from opstrata.emulator._device.runtime import Runtime, runtime
from opstrata.emulator._device.untracked import call_on, call_untracked
from opstrata.emulator._runtime.session import current_runtime, unsupported

# Calls whose answer is the same wherever the tensor is.
_ATTRIBUTES = ("shape", "dtype", "ndim", "layout", "requires_grad", "grad", "grad_fn")
_METHODS = """__hash__ __len__ __reduce_ex__ data_ptr dim element_size is_contiguous
    is_floating_point numel register_hook size storage_offset stride untyped_storage"""
_ANYWHERE = frozenset(
    [*map(getter, _ATTRIBUTES), *(getattr(Tensor, name) for name in _METHODS.split())]
)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PYTHON_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd", "", "CPU")


class GpuMode(TorchFunctionMode):
    """Turns "cuda" into the CPU on the way into torch, and back on the way out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, state = kwargs or {}, current_runtime()
        if state is None or func in _ANYWHERE or func in _BACKWARD:
            return func(*args, **kwargs)
        if any(torch_private.overrides_functions(type_) for type_ in types if type_ is not Tensor):
            return NotImplemented  # So that the subclass's code runs with this mode still on.
        if aten.is_custom(func):
            return call_custom(func, args, kwargs)
        return call(state, func, args, kwargs)


def call(state: Runtime, func: Any, args: Any, kwargs: Any) -> Any:
    """Any of torch's own functions."""
    if torch_private.is_faking():
        return call_on(torch.device("cpu"), func, args, kwargs)
    if not state.tracks_devices:
        return call_untracked(state, func, args, kwargs)
    if aten.Backward.passes_running:
        with aten.in_function(True):
            return call_tracked(func, args, kwargs)
    return call_tracked(func, args, kwargs)


def call_custom(op: Any, args: Any, kwargs: Any) -> Any:
    """An op from torch.library. A body in Python runs with the emulator on, as other code does."""
    overload = op
    if not isinstance(op, torch_private.OpOverload):
        overload = torch_private.resolve(op, args, kwargs)
    inputs = tensors_in((*args, *kwargs.values()))
    device = next((each for each in map(storages.device_of, inputs) if each is not None), None)
    if not runtime().tracks_devices and runtime().backing.type == "cpu":
        device = 0
    if not any(torch_private.has_python_kernel(overload, key) for key in _PYTHON_KEYS):
        if device is not None and not runtime().tracks_devices:
            return _untracked_extension(overload, args, kwargs)
        return call(runtime(), op, args, kwargs)
    return _call_python_kernel(overload, device, args, kwargs)


def _call_python_kernel(overload: Any, device: int | None, args: Any, kwargs: Any) -> Any:
    has_cuda_kernel = device is not None and torch_private.has_python_kernel(overload, "CUDA")
    key = "CUDA" if has_cuda_kernel else "CPU"
    is_composite = not has_cuda_kernel and torch_private.has_kernel(
        overload, "CompositeImplicitAutograd"
    )
    if not is_composite and torch_private.is_faking():
        return overload(*args, **kwargs)
    if not is_composite and device is not None and aten.has_other_modes():
        # They must see the op first, and see its tensors as the CPU's.
        with torch_private.below_other_modes(aten.KernelChoice(overload, key, GpuMode)):
            return overload(*args, **kwargs)
    # A backward pass's mode would see the op and not its body.
    needs_choice = has_cuda_kernel or aten.Backward.passes_running
    with GpuMode(), aten.KernelChoice(overload, key) if needs_choice else nullcontext():
        return torch_private.call_past_function_modes(overload, args, kwargs)


def _untracked_extension(overload: Any, args: Any, kwargs: Any) -> Any:
    try:
        return overload(*args, **kwargs)
    except NotImplementedError as error:
        raise unsupported(f"{overload} has only compiled GPU code") from error


def default_device_handler(real: Callable[..., Any]) -> Callable[..., Any]:
    """`set_default_device` keeps its mode below all others, so what it adds is translated anew."""

    def handle(context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state, kwargs = current_runtime(), kwargs or {}
        if (
            state is None
            or context.device.type != "cuda"
            or not torch_private.takes_default_device(func)
        ):
            return real(context, func, types, args, kwargs)
        if kwargs.get("device") is not None:
            return func(*args, **kwargs)
        return call(state, func, args, {**kwargs, "device": context.device})

    return handle
