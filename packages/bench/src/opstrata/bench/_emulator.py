"""The emulator's private names that this package uses. The two are released together."""

from importlib.util import find_spec

from opstrata.emulator._compiler.cross import TARGETS, BuiltLaunch, cross_compile
from opstrata.emulator._engine.build import BuildError, is_building
from opstrata.emulator._launching import work_done
from opstrata.emulator._probing import probing, reporting
from opstrata.emulator._session import OverBudget

HAS_TRITON = find_spec("triton") is not None

__all__ = [
    "HAS_TRITON",
    "TARGETS",
    "BuildError",
    "BuiltLaunch",
    "OverBudget",
    "cross_compile",
    "is_building",
    "probing",
    "reporting",
    "work_done",
]
