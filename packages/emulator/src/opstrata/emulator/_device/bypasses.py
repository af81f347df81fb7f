"""The parts of torch that no function mode sees: they keep their GPU, or say that they cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.meta_utils import MetaConverter  # What makes a fake of a real tensor.

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._device import aten, storages, torch_private
from opstrata.emulator._device.calls import GpuMode
from opstrata.emulator._device.placement import tensors_in
from opstrata.emulator._runtime.session import unsupported

# What needs a real driver, its allocator, or one of NVIDIA's libraries.
_NOT_IN_TORCH_CUDA = """clock_rate current_blas_handle host_memory_stats list_gpu_processes
    memory_snapshot memory_summary power_draw temperature utilization"""
_NOT_IN_BINDINGS = """_accelerator_getDeviceCapability _broadcast _broadcast_coalesced _gather
    _nccl_version _scatter"""


def bypass_patches() -> list[Patch]:
    bindings = torch._C
    patches: list[Patch] = [
        (kind, "__call__", _scripted(kind.__call__))
        for kind in (bindings.ScriptFunction, bindings.ScriptMethod)
    ]
    patches.append((MetaConverter, "__call__", _seeing_the_cpu(MetaConverter.__call__)))
    patches.append((bindings, "_from_dlpack", _sharing(bindings._from_dlpack)))
    patches += [
        (bindings, name, _refusing(f"torch._C.{name}")) for name in _NOT_IN_BINDINGS.split()
    ]
    patches += [
        (torch.cuda, name, _refusing(f"torch.cuda.{name}")) for name in _NOT_IN_TORCH_CUDA.split()
    ]
    if torch.distributed.is_available():
        start = _without_nccl(torch.distributed.init_process_group)
        patches.append((torch.distributed, "init_process_group", start))
    return patches


def extension_builder_patches(cpp_extension: Any) -> list[Patch]:
    """Every build with CUDA sources asks where CUDA is."""
    return [(cpp_extension, "_join_cuda_home", _refusing("building a CUDA extension"))]


def _refusing(what: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise unsupported(f"{what} needs a real GPU")

    return refuse


def _scripted(call: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript runs in C++, so only its results can be placed."""

    def call_and_place(function: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((*args, *kwargs.values()))
        with torch_private.without_function_modes():
            results = call(function, *args, **kwargs)
        devices = [each for each in map(storages.device_of, inputs) if each is not None]
        if devices:
            aten.place_results(results, devices[0], inputs)
        return results

    return call_and_place


def _seeing_the_cpu(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd on a fake CUDA tensor aborts a process that has no CUDA, so fakes are the CPU's."""

    def convert_as_it_is(*args: Any, **kwargs: Any) -> Any:
        with torch_private.without_mode(GpuMode):
            return convert(*args, **kwargs)

    return convert_as_it_is


def _sharing(from_dlpack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """DLPack gives a new storage for the same memory."""

    def from_dlpack_and_place(*args: Any, **kwargs: Any) -> Tensor:
        tensor = from_dlpack(*args, **kwargs)
        if (owner := storages.storage_at(tensor.data_ptr())) is not None:
            aten.place_results(tensor, storages.device_of_storage(owner), [])
        return tensor

    return from_dlpack_and_place


def _without_nccl(init_process_group: Callable[..., Any]) -> Callable[..., Any]:
    def start(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if backend is None or "nccl" in str(backend).lower():
            raise unsupported("NCCL needs real GPUs")
        return init_process_group(backend, *args, **kwargs)

    return start
