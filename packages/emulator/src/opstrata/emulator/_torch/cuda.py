"""Stand in for the bindings below torch.cuda.

Its public functions stay as they are, so that they work for code that imported them before the
emulator started, and so that Dynamo knows them.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import current_runtime, unsupported
from opstrata.emulator._torch import graphs, jiterator, memory, streams
from opstrata.emulator._torch.properties import CUDA_VERSION, HIP_VERSION, properties
from opstrata.emulator._torch.runtime import NativeRuntime, runtime

# What needs a real driver, its allocator, or one of NVIDIA's libraries.
_NOT_IN_TORCH_CUDA = """current_blas_handle host_memory_stats list_gpu_processes
    memory_snapshot memory_summary power_draw temperature utilization"""
_NOT_IN_BINDINGS = """_accelerator_getDeviceCapability _broadcast _broadcast_coalesced _gather
    _scatter"""
# What manages a cache, a workspace or a clock that the emulator does not have.
_IDLE_BINDINGS = """_accelerator_emptyCache _accelerator_emptyHostCache
    _accelerator_resetAccumulatedStats _cuda_clearCublasWorkspaces _cuda_emptyCache _cuda_init
    _cuda_ipc_collect _cuda_resetAccumulatedMemoryStats _cuda_setMemoryFraction _cuda_sleep
    _host_emptyCache"""
_NVTX = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def refusing(what: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise unsupported(f"{what} needs a real GPU")

    return refuse


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = runtime().current_device
    runtime().set_device(index)
    return before


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    runtime().set_stream(device_index, stream_id)


def _current_stream(index: int) -> tuple[int, int, int]:
    return runtime().current_stream(index), runtime().checked(index), streams.CUDA


def _arch_flags() -> str:
    platform = runtime().platform
    return f"{'' if platform.is_hip() else 'sm_'}{gpus.triton_arch(platform)}"


def _device_count() -> int:
    return runtime().device_count


def _bindings() -> dict[str, Callable[..., Any]]:
    """The functions of torch._C."""
    return {
        "_cuda_getDeviceCount": _device_count,
        "_cuda_getArchFlags": _arch_flags,
        "_cuda_getDevice": lambda: runtime().current_device,
        "_cuda_setDevice": lambda index: runtime().set_device(index),
        "_cuda_getCurrentRawStream": lambda index: runtime().current_stream(index),
        "_cuda_getCurrentStream": _current_stream,
        "_cuda_getDefaultStream": lambda index: (0, runtime().checked(index), streams.CUDA),
        "_cuda_setStream": _set_stream,
        "_cuda_synchronize": lambda: runtime().synchronize(runtime().current_device),
        "_cuda_canDeviceAccessPeer": lambda device, peer: device != peer,
        "_cuda_get_sync_debug_mode": lambda: runtime().sync_debug_mode,
        "_cuda_set_sync_debug_mode": lambda mode: runtime().set_sync_debug_mode(mode),
        "_cuda_isCurrentStreamCapturing": graphs.is_capturing,
        "_cuda_jiterator_compile_and_launch_kernel": jiterator.launch,
        "_cuda_memoryStats": memory.statistics,
        "_cuda_resetPeakMemoryStats": memory.reset_peak,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_getMemoryFraction": lambda index: 1.0,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_synchronizeDevice": lambda index: runtime().synchronize(index),
        "_accelerator_getDeviceStats": memory.statistics,
        "_accelerator_getMemoryInfo": memory.free_and_total,
        "_accelerator_resetPeakStats": memory.reset_peak,
        **dict.fromkeys(_IDLE_BINDINGS.split(), _nothing),
        **{name: refusing(f"torch._C.{name}") for name in _NOT_IN_BINDINGS.split()},
    }


def _functions() -> dict[str, Callable[..., Any]]:
    """The bindings that torch.cuda keeps under names of its own, and what calls NVML."""
    return {
        "_device_count_amdsmi": _device_count,
        "_device_count_nvml": _device_count,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "_get_device_properties": lambda index: properties(runtime().platform, index),
        "_is_in_bad_fork": lambda: False,
        "clock_rate": lambda device=None: gpus.card(runtime().platform).clock_mhz,
        **{name: refusing(f"torch.cuda.{name}") for name in _NOT_IN_TORCH_CUDA.split()},
    }


class _Cudart:
    """Stands in for `torch.cuda.cudart()`."""

    cudaError = SimpleNamespace(success=0)
    cudaMemGetInfo = staticmethod(memory.free_and_total)
    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: 0)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return refusing(name)


def while_emulating(owner: Any, name: str, stand_in: Callable[..., Any]) -> Patch:
    """Code that imports the function inside the block gets torch's own back after it."""
    real = getattr(owner, name, None)

    def function(*args: Any, **kwargs: Any) -> Any:
        if real is not None and current_runtime() is None:
            return real(*args, **kwargs)
        return stand_in(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    return owner, name, function


def _on_calling_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd makes a thread for each GPU only once, and so knows none that comes later."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


def _class_patches(module: Any, stand_in: type) -> list[Patch]:
    """torch's class makes a stand-in too, for code that imported it before the emulator started."""
    name = stand_in.__name__
    real = getattr(module, name)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not real:
            raise unsupported(f"a subclass of torch.cuda.{name} from before the emulator started")
        return stand_in(*args, **kwargs)

    return [(torch.cuda, name, stand_in), (module, name, stand_in), (real, "__new__", new)]


def shared_patches() -> list[Patch]:
    """What is the same for every emulated GPU."""
    cuda: Any = torch.cuda
    patches = [while_emulating(torch._C, name, value) for name, value in _bindings().items()]
    patches += [while_emulating(cuda, name, value) for name, value in _functions().items()]
    run_backward = _on_calling_thread(torch.autograd.graph._engine_run_backward)
    patches += [
        (torch._C, "_has_cuda", True),
        (cuda.MemPool, "__new__", staticmethod(refusing("torch.cuda.MemPool"))),
        (cuda, "_cudart", _Cudart()),
        (cuda.graphs, "_cuda_isCurrentStreamCapturing", graphs.is_capturing),
        (cuda.graphs, "_graph_pool_handle", graphs.new_pool),
        # A seed takes effect at once, and does not wait for the first tensor.
        (cuda.random, "_lazy_call", lambda call, **kind: call()),
        (torch.autograd, "_engine_run_backward", run_backward),
        (torch.autograd.graph, "_engine_run_backward", run_backward),
        *memory.storage_patches(),
    ]
    for stand_in in (streams.Stream, streams.ExternalStream, streams.Event):
        patches += _class_patches(cuda.streams, stand_in)
    patches += _class_patches(cuda.graphs, graphs.CUDAGraph)
    patches += [(cuda.nvtx._nvtx, name, _nothing) for name in _NVTX]
    return patches


def patches_for(state: NativeRuntime) -> list[Patch]:
    """What is read as a plain attribute, and so is set anew by each block."""
    is_hip = state.platform.is_hip()
    return [
        (torch.version, "cuda", None if is_hip else torch.version.cuda or CUDA_VERSION),
        (torch.version, "hip", (torch.version.hip or HIP_VERSION) if is_hip else None),
        (torch.cuda, "default_generators", state.generators),
        (torch.cuda, "_initialized", False),
        (torch.cuda, "_cached_device_count", None),
        (torch.cuda, "_queued_calls", []),
        (torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)()),
        (torch.cuda.graph, "default_capture_stream", None),
    ]
