"""An emulated GPU: run any project's Triton code on a CPU, with every launch checked."""

from opstrata.emulator._base.findings import Hazard, KernelFault, Kind, Unsupported
from opstrata.emulator._runtime.session import EmulatedGpu, Launch
from opstrata.emulator._session.api import emulate, is_emulated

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
