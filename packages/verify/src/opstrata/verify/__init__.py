"""Find a GPU kernel's bugs from one example call, with or without a GPU."""

# A check travels through the folders in this order:
#   _inputs    turns a case, which is a short recipe, into a call's arguments.
#   _planning  chooses the cases.
#   _oracle    says what the reference makes of a call, and how far a right kernel may be from that.
#   _checks    calls the kernel and judges it.
#   _running   runs a job's cases, finds the cause of each failure, and survives crashes.
#   _report    holds and prints what was found.

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstrata.verify._api import verify
    from opstrata.verify._report.records import Failure, Hazard, Result
    from opstrata.verify._report.report import Report

__all__ = ["Failure", "Hazard", "Report", "Result", "verify"]

_MODULES = {
    "Failure": "_report.records",
    "Hazard": "_report.records",
    "Report": "_report.report",
    "Result": "_report.records",
    "verify": "_api",
}

if not TYPE_CHECKING:
    # Imported on first use, since pytest imports this package in every run and torch takes seconds.
    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
