"""The emulator's private names that this package uses. The two are released together."""

from importlib.util import find_spec

import torch

from opstrata.emulator import is_emulated
from opstrata.emulator._base.building import BuildError
from opstrata.emulator._runtime.launching import work_done
from opstrata.emulator._runtime.session import KernelRun, OverBudget, Session
from opstrata.emulator._session.probing import lend_to_gpu, on_second_gpu, probing, reporting

HAS_TRITON = find_spec("triton") is not None

__all__ = [
    "HAS_TRITON",
    "BuildError",
    "KernelRun",
    "OverBudget",
    "Session",
    "is_emulated_gpu",
    "is_real_gpu",
    "lend_to_gpu",
    "on_second_gpu",
    "probing",
    "reporting",
    "work_done",
]


def is_emulated_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and is_emulated()


def is_real_gpu(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta") and not is_emulated_gpu(device)
