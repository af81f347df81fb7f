"""Run a torch function on an emulated GPU, and move tensors to and from one."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._device import aten, generators, numerics, storages
from opstrata.emulator._device.runtime import runtime
from opstrata.emulator._runtime.session import current_runtime, unsupported

_EMPTY = (
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
)


class _Running(threading.local):
    """The device and the inputs of the call that is running."""

    call: tuple[int, list[Tensor]] | None = None


_running = _Running()


def is_inside_call() -> bool:
    """Whether a torch call on a GPU is running, whose temporaries have not been placed."""
    return _running.call is not None


def place_early(tensor: Tensor) -> None:
    """For a callback that is handed one of a call's tensors before the call has returned."""
    if _running.call is not None:
        aten.place_results(tensor, *_running.call)


def run_on_gpu(
    device: int, name: str, func: Callable[..., Any], args: Any, kwargs: Any, inputs: list[Tensor]
) -> Any:
    """Call `func`, whose arguments name only the CPU, and put what it makes on the device."""
    state, outer = runtime(), _running.call
    _running.call = device, inputs
    try:
        if state.captures or state.sync_debug_mode or generators.is_random(name):
            results = _run_with_care(device, name, func, args, kwargs)
        else:
            results = numerics.call_as_on_gpu(name, func, args, kwargs)
    except NotImplementedError as error:
        reason = str(error).partition(". ")[0].strip()
        raise unsupported(
            f"torch cannot run {name} on the CPU that emulates the GPU: {reason}"
        ) from error
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):  # torch has no class for this error.
            raise unsupported("the host has too little memory to emulate this") from error
        raise
    finally:
        _running.call = outer
    aten.place_results(results, device, inputs)
    if (
        name in _EMPTY
        and "out" not in kwargs
        and (storage := storages.storage_of(results)) is not None
    ):
        storages.poison(storage)
    return results


def _run_with_care(device: int, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    state = runtime()
    with contextlib.ExitStack() as stack:
        if generators.is_random(name):
            generators.check_generator(kwargs.get("generator"), is_on_gpu=True)
            stack.enter_context(generators.drawing_on(device))
        if state.sync_debug_mode or state.capture_on(device):
            stack.enter_context(aten.Watcher(device))
            if name == "one_hot" and (classes := kwargs.get("num_classes", (*args, -1)[1])) > 0:
                # Only the CPU's kernel reads the values to check them.
                return (args[0][..., None] == torch.arange(classes, device="cpu")).long()
        return numerics.call_as_on_gpu(name, func, args, kwargs)


def transfer(
    tensor: Tensor, target: int | None, non_blocking: bool = False, **options: Any
) -> Tensor:
    """A copy on that GPU, or with None on the host. `options` are those of `Tensor.to`."""
    source = storages.device_of(tensor)
    options = {**options, "copy": True}
    gpu = source if target is None else target
    assert gpu is not None
    if source is None or target is None:
        # torch pins the result of a copy to the host that does not wait.
        note_host_copy(gpu, non_blocking, target is None or storages.is_pinned(tensor))
    if target is not None:
        copy: Tensor = run_on_gpu(gpu, "to", Tensor.to, (tensor,), options, [tensor])
    elif non_blocking and runtime().capture_on(gpu):
        copy = torch.empty_like(tensor, dtype=options.get("dtype"), device="cpu")
        aten.place_results(copy, None, [])
        run_on_gpu(gpu, "copy_", Tensor.copy_, (copy, tensor), {}, [])
    else:
        copy = tensor.to(**options)
        if non_blocking:
            aten.place_results(copy, None, [])
    if copy.grad_fn is not None:
        copy.grad_fn.register_hook(lambda gradients, _: (_copied_to(source, gradients[0]),))
    return copy


def _copied_to(device: int | None, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or current_runtime() is None:
        return gradient
    return gradient.to("cpu" if device is None else torch.device("cuda", device), copy=True)


def note_host_copy(device: int, non_blocking: bool, is_pinned: bool) -> None:
    """A copy between a GPU and the host waits for the GPU, unless it is asked not to."""
    if runtime().capture_on(device) and not is_pinned:
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
            "pin_memory=True."
        )
    if not non_blocking:
        runtime().wait_for(device)
