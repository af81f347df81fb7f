"""Stand in for what lies below torch.cuda and torch.accelerator.

Where it can, this replaces torch's private bindings and leaves its public functions to run as
they are, so that those work even for code that imported them before the emulator started.
"""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._device import generators, graphs, memory_statistics, streams
from opstrata.emulator._device.runtime import Runtime, runtime
from opstrata.emulator._runtime.session import current_runtime
from opstrata.platforms import Platform

# What a CPU build of torch claims to have been built with.
_CUDA_VERSION, _HIP_VERSION = "13.0", "7.0.0"


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` gives."""

    name: str
    major: int
    minor: int
    gcnArchName: str
    total_memory: int
    multi_processor_count: int
    L2_cache_size: int
    warp_size: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    shared_memory_per_block: int = 48 * 1024
    regs_per_multiprocessor: int = 65536
    max_threads_per_block: int = gpus.MOST_THREADS
    max_threads_per_multi_processor: int = 2048
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def properties(platform: Platform, index: int) -> DeviceProperties:
    shared = gpus.shared_memory_bytes(platform)
    return DeviceProperties(
        platform.name,
        *gpus.capability(platform),
        gcnArchName=f"{gpus.triton_arch(platform)}:sramecc+:xnack-"
        if platform.is_hip()
        else platform.name,
        total_memory=gpus.memory_bytes(platform),
        multi_processor_count=gpus.multiprocessors(platform),
        L2_cache_size=platform.l2_bytes or 40 * 2**20,
        warp_size=gpus.warp_size(platform),
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared if platform.is_hip() else shared + 1024,
        uuid=uuid.UUID(int=index + 1),
        pci_bus_id=index + 1,
    )


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = runtime().current_device
    runtime().set_device(index)
    return before


def _set_stream(stream: streams.Stream | None) -> None:
    if stream is not None:
        runtime().set_stream(stream)


def _set_sync_debug_mode(mode: int) -> None:
    runtime().sync_debug_mode = mode


def _nothing(*args: Any, **kwargs: Any) -> None:
    """For what manages a cache or a profiler that the emulator does not have."""


def _bindings() -> dict[str, Callable[..., Any]]:
    """The functions of torch._C."""
    return {
        "_cuda_getDevice": lambda: runtime().current_device,
        "_cuda_setDevice": lambda index: runtime().set_device(index),
        "_cuda_getCurrentRawStream": lambda index: runtime().current_stream(index).cuda_stream,
        "_cuda_synchronize": lambda: runtime().synchronize(runtime().current_device),
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_get_sync_debug_mode": lambda: runtime().sync_debug_mode,
        "_cuda_set_sync_debug_mode": _set_sync_debug_mode,
        "_cuda_memoryStats": memory_statistics.statistics,
        "_cuda_resetPeakMemoryStats": memory_statistics.reset_peak,
        "_cuda_resetAccumulatedMemoryStats": _nothing,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_setMemoryFraction": _nothing,
        "_cuda_getMemoryFraction": lambda index: 1.0,
        "_cuda_emptyCache": _nothing,
        "_cuda_ipc_collect": _nothing,
        "_cuda_sleep": _nothing,
        "_host_emptyCache": _nothing,
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_get_accelerator": lambda *_: torch.device("cuda"),
        "_accelerator_getDeviceIndex": lambda: runtime().current_device,
        "_accelerator_setDeviceIndex": lambda index: runtime().set_device(index),
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_getStream": lambda index: runtime().current_stream(index),
        "_accelerator_setStream": lambda stream: runtime().set_stream(stream),
        "_accelerator_synchronizeDevice": lambda index: runtime().synchronize(
            runtime().checked(index)
        ),
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getDeviceStats": memory_statistics.statistics,
        "_accelerator_getMemoryInfo": memory_statistics.free_and_total,
        "_accelerator_resetPeakStats": memory_statistics.reset_peak,
        "_accelerator_resetAccumulatedStats": _nothing,
        "_accelerator_emptyCache": _nothing,
        "_accelerator_emptyHostCache": _nothing,
    }


def _functions() -> dict[str, Callable[..., Any]]:
    """The functions of torch.cuda that have no single binding below them."""
    return {
        "is_available": lambda: True,
        "device_count": lambda: runtime().device_count,
        "get_arch_list": lambda: [_arch_name(runtime().platform)],
        "current_stream": lambda device=None: runtime().current_stream(device),
        "default_stream": lambda device=None: runtime().default_stream(device),
        "set_stream": _set_stream,
        "mem_get_info": memory_statistics.free_and_total,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "_get_device_properties": lambda index: properties(runtime().platform, index),
    }


def _arch_name(platform: Platform) -> str:
    return f"{'' if platform.is_hip() else 'sm_'}{gpus.triton_arch(platform)}"


def _while_emulating(owner: Any, name: str, stand_in: Callable[..., Any]) -> Patch:
    """Code that imports the function inside the block gets torch's own back after it."""
    real = getattr(owner, name, stand_in)

    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (real if current_runtime() is None else stand_in)(*args, **kwargs)

    return owner, name, function


def shared_patches() -> list[Patch]:
    """What is the same for every emulated GPU."""
    cuda = torch.cuda

    def is_capturing() -> bool:
        return runtime().capture_on(runtime().current_device) is not None

    patches: list[Patch] = [(torch._C, name, value) for name, value in _bindings().items()]
    patches += [_while_emulating(cuda, name, value) for name, value in _functions().items()]
    patches += [
        _while_emulating(cuda.memory, "mem_get_info", memory_statistics.free_and_total),
        _while_emulating(cuda.random, "device_count", lambda: runtime().device_count),
        (cuda, "_initialized", True),
        (cuda, "_is_in_bad_fork", lambda: False),
        (cuda.graphs, "_cuda_isCurrentStreamCapturing", is_capturing),
        (cuda.graphs, "_graph_pool_handle", graphs.new_pool),
        (torch, "Generator", generators.Generator),
        (torch, "Stream", streams.Stream),
        (torch, "Event", streams.AcceleratorEvent),
    ]
    for stand_in in (streams.Stream, streams.ExternalStream, streams.Event):
        patches += [(module, stand_in.__name__, stand_in) for module in (cuda, cuda.streams)]
    patches += [(module, "CUDAGraph", graphs.CUDAGraph) for module in (cuda, cuda.graphs)]
    for name in ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"):
        patches.append((cuda.nvtx._nvtx, name, _nothing))  # type: ignore[attr-defined]
    return patches


def patches_for(state: Runtime) -> list[Patch]:
    """What is read as a plain attribute, and so is set anew by each block."""
    is_hip = state.platform.is_hip()
    return [
        (torch.version, "cuda", None if is_hip else torch.version.cuda or _CUDA_VERSION),
        (torch.version, "hip", (torch.version.hip or _HIP_VERSION) if is_hip else None),
        (torch.cuda, "default_generators", state.generators),
        (torch.cuda.graph, "default_capture_stream", None),
    ]
