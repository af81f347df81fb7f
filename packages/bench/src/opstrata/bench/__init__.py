"""Time, tune and compare kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opstrata.bench._results.records import CaseResult, Row
    from opstrata.bench._results.results import Results
    from opstrata.bench._results.timing import Timing
    from opstrata.bench._timing.benchmark import benchmark
    from opstrata.harness.calls.workload import Workload, capture

__all__ = [
    "CaseResult",
    "Results",
    "Row",
    "Timing",
    "Workload",
    "benchmark",
    "capture",
]

_MODULES = {
    "CaseResult": "opstrata.bench._results.records",
    "Results": "opstrata.bench._results.results",
    "Row": "opstrata.bench._results.records",
    "Timing": "opstrata.bench._results.timing",
    "Workload": "opstrata.harness.calls.workload",
    "benchmark": "opstrata.bench._timing.benchmark",
    "capture": "opstrata.harness.calls.workload",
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
