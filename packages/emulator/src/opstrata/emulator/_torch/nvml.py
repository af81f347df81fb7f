"""Answer for NVML, in `pynvml` and in any copy of it that a project has vendored."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._torch import memory as gpu_memory
from opstrata.emulator._torch.properties import (
    CUDA_VERSION,
    DRIVER_VERSION,
    DeviceProperties,
    properties,
)
from opstrata.emulator._torch.runtime import runtime


def nvml_patches(nvml: Any) -> list[Patch]:
    """A handle is the device's properties. Any other query raises NVML's "not supported"."""
    if not hasattr(nvml, "_nvmlGetFunctionPointer"):
        return []

    def initialise(*flags: int) -> None:
        if runtime().platform.is_hip():
            raise nvml.NVMLError(nvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def handles() -> list[DeviceProperties]:
        return [properties(runtime().platform, index) for index in range(runtime().device_count)]

    def by_index(index: int) -> DeviceProperties:
        if not 0 <= index < runtime().device_count:
            raise nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
        return handles()[index]

    def by_uuid(text: str) -> DeviceProperties:
        for handle in handles():
            if _uuid(handle) == text:
                return handle
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)

    def memory(handle: DeviceProperties, version: Any = None) -> SimpleNamespace:
        free, total = gpu_memory.free_and_total(handles().index(handle))
        return SimpleNamespace(total=total, used=total - free, free=free, reserved=0)

    def clock_mhz(handle: DeviceProperties, kind: int) -> int:
        is_memory = kind == nvml.NVML_CLOCK_MEM
        return (handle.memory_clock_rate if is_memory else handle.clock_rate) // 1000

    def cuda_version() -> int:
        major, minor = map(int, CUDA_VERSION.split("."))
        return 1000 * major + 10 * minor

    def refuse(name: str) -> None:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    answers: dict[str, Callable[..., Any]] = {
        "nvmlInit": initialise,
        "nvmlInitWithFlags": initialise,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: DRIVER_VERSION,
        "nvmlSystemGetCudaDriverVersion": cuda_version,
        "nvmlSystemGetCudaDriverVersion_v2": cuda_version,
        "nvmlDeviceGetCount": lambda: runtime().device_count,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetIndex": lambda handle: handles().index(handle),
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetUUID": _uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (handle.major, handle.minor),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMemoryBusWidth": lambda handle: handle.memory_bus_width,
        "nvmlDeviceGetClockInfo": clock_mhz,
        "nvmlDeviceGetMaxClockInfo": clock_mhz,
        "nvmlDeviceGetPciInfo": _pci_info,
        "nvmlDeviceGetP2PStatus": lambda *devices_and_kind: nvml.NVML_P2P_STATUS_OK,
        "_nvmlGetFunctionPointer": refuse,
    }
    return [(nvml, name, answer) for name, answer in answers.items()]


def _uuid(handle: DeviceProperties) -> str:
    return f"GPU-{handle.uuid}"


def _pci_info(handle: DeviceProperties) -> SimpleNamespace:
    bus = handle.pci_bus_id
    return SimpleNamespace(domain=0, bus=bus, device=0, busId=f"00000000:{bus:02X}:00.0")
