"""Turn torch's side of the emulation on and off."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from opstrata.emulator._base.imports import on_import
from opstrata.emulator._base.patching import Patch, Patches, patched
from opstrata.emulator._device import calls, cuda, torch_private
from opstrata.emulator._device.autograd import autograd_patches
from opstrata.emulator._device.bypasses import bypass_patches, extension_builder_patches
from opstrata.emulator._device.nvml import nvml_patches
from opstrata.emulator._device.runtime import Runtime, runtime
from opstrata.emulator._device.serialization import serialization_patch
from opstrata.platforms import _detect, use_platform

# What is applied now, outermost first.
_applied: list[Patches] = []


@contextmanager
def emulated_torch() -> Iterator[None]:
    """What nested blocks share. Each stand-in answers for whichever runtime is current."""
    context = torch_private.DeviceContext
    patches = [
        *cuda.shared_patches(),
        serialization_patch(),
        *autograd_patches(),
        *bypass_patches(),
        (context, "__torch_function__", calls.default_device_handler(context.__torch_function__)),
        (threading.Thread, "_bootstrap_inner", _with_mode(threading.Thread._bootstrap_inner)),  # type: ignore[attr-defined]
        (_detect, "_started_gpus", lambda: [runtime().platform] * runtime().device_count),
    ]
    with ExitStack() as stack:

        def patch_library(make: Callable[[Any], list[Patch]]) -> Callable[[ModuleType], object]:
            return lambda module: stack.enter_context(patched(make(module)))

        stack.enter_context(_suspendable(patches))
        stack.enter_context(on_import("pynvml", patch_library(nvml_patches)))
        stack.enter_context(
            on_import("torch.utils.cpp_extension", patch_library(extension_builder_patches))
        )
        stack.enter_context(on_import("torch._dynamo", patch_library(_eager), during=_suspended))
        yield


@contextmanager
def presenting(state: Runtime) -> Iterator[None]:
    """What each block sets for itself."""
    default_device = _default_device_context()
    with _suspendable(cuda.patches_for(state)), _mode_in_this_thread():
        try:
            yield
        finally:
            left = _default_device_context()
            if left is not default_device and left is not None and left.device.type == "cuda":
                torch.set_default_device(default_device and default_device.device)


@contextmanager
def _mode_in_this_thread() -> Iterator[None]:
    if any(isinstance(mode, calls.GpuMode) for mode in torch_private.function_modes()):
        yield
        return
    mode = calls.GpuMode().__enter__()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        others = [each for each in torch_private.function_modes() if each is not mode]
        torch_private.set_function_modes(others)


def _default_device_context() -> Any:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def forget_hardware() -> None:
    """Drop what torch and opstrata have remembered of the devices that there are."""
    torch.get_device_module.cache_clear()
    if probes := sys.modules.get("torch.utils._triton"):
        for probe in vars(probes).values():
            getattr(probe, "cache_clear", lambda: None)()
    with use_platform("cpu"):  # Whoever listens for a change of platform forgets its choices.
        pass


def _with_mode(bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    """A function mode belongs to one thread, so each new thread gets one."""

    def bootstrap_with_mode(thread: threading.Thread) -> None:
        with calls.GpuMode():
            bootstrap(thread)

    return bootstrap_with_mode


def _eager(dynamo: Any) -> list[Patch]:
    """Compiled functions run as they are written, as under the stance "force_eager".

    The public `set_stance` cannot be used inside compiled code, and the program could undo it.
    """
    frames = dynamo.eval_frame
    return [
        (frames, "_stance", frames.DynamoStance("force_eager")),
        (frames, "_callback_from_stance", lambda callback: None),
    ]


@contextmanager
def _suspendable(patches: list[Patch]) -> Iterator[None]:
    with patched(patches) as applied:
        _applied.append(applied)
        try:
            yield
        finally:
            _applied.remove(applied)


@contextmanager
def _suspended() -> Iterator[None]:
    """Dynamo lists torch's functions when it is imported, and must not keep the stand-ins."""
    for patches in reversed(_applied):
        patches.undo()
    try:
        with torch_private.without_function_modes():
            yield
    finally:
        for patches in _applied:
            patches.apply()
