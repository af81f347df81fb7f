"""An emulated GPU: run any project's Triton code on a CPU, with every launch checked."""

from opstrata.emulator._api import emulate, is_emulated
from opstrata.emulator._findings import Hazard, KernelFault, Kind, Unsupported
from opstrata.emulator._session import EmulatedGpu, Launch

__all__ = [
    "EmulatedGpu",
    "Hazard",
    "KernelFault",
    "Kind",
    "Launch",
    "Unsupported",
    "emulate",
    "is_emulated",
]
