"""Time, tune and compare kernels. `verify` and its records are those of `opstrata.verify`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstrata.bench._results.records import CaseResult, Row
    from opstrata.bench._results.results import Results
    from opstrata.bench._results.timing import Timing
    from opstrata.bench._timing.benchmark import benchmark
    from opstrata.bench._workloads.workload import Workload, capture
    from opstrata.verify import Failure, Hazard, Report, Result, verify

__all__ = [
    "CaseResult",
    "Failure",
    "Hazard",
    "Report",
    "Result",
    "Results",
    "Row",
    "Timing",
    "Workload",
    "benchmark",
    "capture",
    "verify",
]

_MODULES = {
    "CaseResult": "opstrata.bench._results.records",
    "Failure": "opstrata.verify",
    "Hazard": "opstrata.verify",
    "Report": "opstrata.verify",
    "Result": "opstrata.verify",
    "Results": "opstrata.bench._results.results",
    "Row": "opstrata.bench._results.records",
    "Timing": "opstrata.bench._results.timing",
    "Workload": "opstrata.bench._workloads.workload",
    "benchmark": "opstrata.bench._timing.benchmark",
    "capture": "opstrata.bench._workloads.workload",
    "verify": "opstrata.verify",
}

if not TYPE_CHECKING:
    # Imported on first use, so that `opstrata --help` does not wait for torch.
    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("opstrata.kernels")  # Registers the catalogue.
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
