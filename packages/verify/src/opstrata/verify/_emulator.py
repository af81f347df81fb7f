"""What this package uses of the emulator. The two are released together."""

import functools
from importlib.util import find_spec

import torch

from opstrata.emulator import is_emulated
from opstrata.emulator.internal import (
    BuildError,
    HostPointer,
    KernelRun,
    OverBudget,
    Session,
    built_device,
    emulating,
    emulating_unless_up,
    on_host,
    reporting,
    view_on_gpu,
    work_done,
)

GPU = torch.device("cuda", 0)
HAS_TRITON = find_spec("triton") is not None

__all__ = [
    "GPU",
    "HAS_TRITON",
    "BuildError",
    "HostPointer",
    "KernelRun",
    "OverBudget",
    "Session",
    "can_emulate",
    "emulating",
    "emulating_unless_up",
    "is_emulated_gpu",
    "is_real_gpu",
    "on_host",
    "reporting",
    "view_on_gpu",
    "work_done",
]


@functools.cache
def can_emulate() -> bool:
    """False on a machine that cannot build the emulated GPU, as for want of a C++ compiler."""
    try:
        built_device()
    except BuildError:
        return False
    return True


def is_emulated_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and is_emulated()


def is_real_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta") and not is_emulated_gpu(device)
