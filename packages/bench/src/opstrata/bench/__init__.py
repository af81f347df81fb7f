"""Verify, benchmark and tune kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstrata.bench._benchmark import benchmark
    from opstrata.bench._results import Results
    from opstrata.bench._verify import Report, verify
    from opstrata.bench._workload import Workload, capture

__all__ = ["Report", "Results", "Workload", "benchmark", "capture", "verify"]

# Imported on first use, so that `opstrata --help` and the pytest plugin do not wait for torch.
_MODULES = {
    "Report": "_verify",
    "Results": "_results",
    "Workload": "_workload",
    "benchmark": "_benchmark",
    "capture": "_workload",
    "verify": "_verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
