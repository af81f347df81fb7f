"""What opstrata's other packages need of the emulator. It is outside the promises to users."""

from opstrata.emulator._base.building import BuildError
from opstrata.emulator._runtime.launching import work_done
from opstrata.emulator._runtime.session import KernelRun, OverBudget, Session
from opstrata.emulator._session.cross import TARGETS, BuiltLaunch, cross_compile
from opstrata.emulator._session.estimates import estimating, has_estimates
from opstrata.emulator._session.probing import emulating, emulating_unless_up, on_host, reporting
from opstrata.emulator._torch.binding import built_device
from opstrata.emulator._torch.events import NeedsValues
from opstrata.emulator._torch.runtime import view_on_gpu
from opstrata.emulator._triton.arguments import HostPointer

__all__ = [
    "TARGETS",
    "BuildError",
    "BuiltLaunch",
    "HostPointer",
    "KernelRun",
    "NeedsValues",
    "OverBudget",
    "Session",
    "built_device",
    "cross_compile",
    "emulating",
    "emulating_unless_up",
    "estimating",
    "has_estimates",
    "on_host",
    "reporting",
    "view_on_gpu",
    "work_done",
]
