"""Turn torch's side of the emulation on and off."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from opstrata.emulator._base.imports import patched_on_import
from opstrata.emulator._base.patching import Patch, patched, variables_set
from opstrata.emulator._torch import cuda, estimating, events, order, smi
from opstrata.emulator._torch.binding import native
from opstrata.emulator._torch.nvml import nvml_patches
from opstrata.emulator._torch.ops import libraries, registration
from opstrata.emulator._torch.ops.attention import choice as attention_choice
from opstrata.emulator._torch.runtime import NativeRuntime, runtime
from opstrata.platforms import Platform, use_platform
from opstrata.platforms.internal import detect

_ENDED = (
    "this tensor was on an emulated GPU, and its emulate() block has ended. On a machine with a "
    "real GPU, move what you need to the CPU inside the block"
)


class _NoGpu:
    """Stands among the calls that torch makes when CUDA starts, and keeps it from starting.

    A CUDA build looks for its driver only once, and a block has used that up. This raises as torch
    unpacks it. An error from the call itself would be wrapped in a class that is no RuntimeError,
    which is what Inductor and others take to mean that there is no GPU.
    """

    def __iter__(self) -> Iterator[Any]:
        raise RuntimeError("there is no GPU here outside an emulate() block")


_NO_GPU: Any = _NoGpu()


def has_real_gpu() -> bool:
    """To be asked before the emulation starts."""
    return torch.cuda.is_available()


@contextmanager
def emulated_torch() -> Iterator[None]:
    """What nested blocks share. Each stand-in answers for whichever runtime is current."""
    patches = [
        *cuda.shared_patches(),
        *attention_choice.patches(),
        *libraries.patches(),
        *order.fault_handler_patches(),
        (detect, "_started_gpus", _gpus),
        (detect, "_unstarted_gpus", _gpus),
        (detect, "gpus_are_emulated", True),
    ]
    with ExitStack() as stack:
        stack.enter_context(_in_place_of_cuda(has_real_gpu()))
        stack.enter_context(patched(patches))
        stack.enter_context(patched_on_import("pynvml", nvml_patches))
        stack.enter_context(patched_on_import("torch.utils.cpp_extension", _no_cuda_builds))
        yield


@contextmanager
def _in_place_of_cuda(is_beside_real_gpu: bool) -> Iterator[None]:
    """With no real GPU, the kernels stay afterwards, for the tensors that outlive the block.

    With one, all is put back. Those tensors are then emptied, so that it is never given their
    addresses.
    """
    events.listen()
    estimating.listen_for_ops()
    order.name_machinery()
    native().replace_cuda(is_beside_real_gpu)
    native().exchange_attention_choice()
    try:
        if is_beside_real_gpu:
            native().list_storages()
        registration.register_kernels()
        yield
    finally:
        if is_beside_real_gpu:
            native().forbid_listed_storages(_ENDED.encode())
            registration.unregister_kernels()
        native().exchange_attention_choice()
        native().restore_cuda(is_beside_real_gpu)
        if not is_beside_real_gpu and _NO_GPU not in torch.cuda._queued_calls:
            torch.cuda._queued_calls.insert(0, _NO_GPU)


@contextmanager
def presenting(state: NativeRuntime, outer: NativeRuntime | None) -> Iterator[None]:
    """What each block sets for itself."""
    default_device = _default_device_context()
    seeds = torch.cuda._lazy_seed_tracker.get_calls()
    variables = {}
    if not state.platform.is_hip():
        variables["PATH"] = smi.path_with_smi(state.platform, state.device_count)
    with state.current(outer), patched(cuda.patches_for(state)), variables_set(variables):
        for seed, _ in filter(None, seeds):  # Those that were set before the block.
            seed()
        try:
            yield
        finally:
            left = _default_device_context()
            if left is not default_device and left is not None and left.device.type == "cuda":
                torch.set_default_device(default_device and default_device.device)


def _gpus(*variables: str | None) -> list[Platform]:
    return [runtime().platform] * runtime().device_count


def _no_cuda_builds(cpp_extension: Any) -> list[Patch]:
    """Every build with CUDA sources asks where CUDA is."""
    return [(cpp_extension, "_join_cuda_home", cuda.refusing("building a CUDA extension"))]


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
