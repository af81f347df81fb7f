"""The NVIDIA GPUs that CUDA will show, found without starting CUDA in this process."""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from opstrata.platforms._detection.visibility import visible_indices
from opstrata.platforms._gpus import nvidia_gpu
from opstrata.platforms._platform import Platform

VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")

_PROBE = Path(__file__).with_name("driver_probe.py")
_PROBE_SECONDS = 120


def visible_gpus() -> list[Platform]:
    """In CUDA's order. Empty where there is no driver, or one too old for this torch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        return []
    gpus = _ask_nvml(visible)
    return _ask_driver() if gpus is None else gpus


def _ask_nvml(visible: str | None) -> list[Platform] | None:
    """None where NVML is missing or broken, or cannot tell what CUDA will do."""
    if "MIG-" in (visible or ""):
        return None
    try:
        import pynvml
    except ImportError:
        return None
    # An old pynvml, installed by something else, lacks functions or gives names as bytes.
    with contextlib.suppress(pynvml.NVMLError, AttributeError), contextlib.ExitStack() as session:
        pynvml.nvmlInit()
        session.callback(pynvml.nvmlShutdown)
        if not _runs_torch(pynvml.nvmlSystemGetCudaDriverVersion()):
            return None  # A forward-compatibility libcuda may be newer than NVML says.
        by_bus = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            with contextlib.suppress(pynvml.NVMLError_NotSupported):
                if pynvml.nvmlDeviceGetMigMode(handle)[0]:
                    return None  # CUDA shows instances of this GPU, not the GPU.
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
            if not isinstance(name := pynvml.nvmlDeviceGetName(handle), str):
                return None
            gpu = nvidia_gpu(name, (major, minor), memory)
            pci = pynvml.nvmlDeviceGetPciInfo(handle)
            by_bus[pci.domain, pci.bus, pci.device] = pynvml.nvmlDeviceGetUUID(handle), gpu
        return _as_cuda_shows([by_bus[address] for address in sorted(by_bus)], visible)
    return None


def _as_cuda_shows(
    by_bus: list[tuple[str, Platform]], visible: str | None
) -> list[Platform] | None:
    # CUDA's default order is fastest first, by a heuristic that it does not publish. The bus order
    # will do only when it is asked for, when the GPUs are alike, or when no index is involved.
    if not (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({gpu.name for _, gpu in by_bus}) <= 1
        or (visible and all(entry.startswith("GPU-") for entry in visible.split(",")))
    ):
        return None
    indices = visible_indices(visible, [uuid for uuid, _ in by_bus])
    if len(set(indices)) < len(indices):
        return []  # CUDA refuses to start when a device is named twice.
    return [by_bus[index][1] for index in indices]


def _ask_driver() -> list[Platform]:
    """Start the driver in a child process, which reads the variables itself and then exits."""
    command = [sys.executable, "-I", "-S", str(_PROBE)]
    try:
        child = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_SECONDS)
        # Libraries that share GPUs between containers print banners of their own.
        answer = json.loads(child.stdout.rpartition(b"opstrata:")[2].partition(b"\n")[0])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        warnings.warn(
            f"could not ask the CUDA driver for its GPUs, so none is assumed until CUDA starts "
            f"({error}). Call torch.cuda.init() first, or set OPSTRATA_PLATFORM.",
            RuntimeWarning,
            stacklevel=2,
        )
        return []
    if not _runs_torch(answer["version"]):
        return []
    return [nvidia_gpu(name, tuple(arch), *sizes) for name, arch, *sizes in answer["gpus"]]


def _runs_torch(driver_version: int) -> bool:
    """A driver runs every CUDA release up to the end of its own major version."""
    return driver_version // 1000 >= int(str(torch.version.cuda).partition(".")[0])
