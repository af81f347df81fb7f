"""An emulated GPU: run any project's Triton code on a CPU, with every launch checked."""

from opstrata.emulator._base.cost import Bound, Cost, LineCost, Step
from opstrata.emulator._base.findings import Hazard, KernelFault, Kind, Unsupported
from opstrata.emulator._runtime.session import EmulatedGpu, Launch
from opstrata.emulator._session.api import current_gpu, emulate, is_emulated
from opstrata.emulator._session.preset import Preset

__all__ = [
    "Bound",
    "Cost",
    "EmulatedGpu",
    "Hazard",
    "KernelFault",
    "Kind",
    "Launch",
    "LineCost",
    "Preset",
    "Step",
    "Unsupported",
    "current_gpu",
    "emulate",
    "is_emulated",
]
