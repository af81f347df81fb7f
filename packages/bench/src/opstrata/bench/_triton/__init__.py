"""Run and build Triton kernels with no GPU.

Triton has no public way to do either, so this folder, and no other, uses its private names.
The functions exist only where Triton is `AVAILABLE`.
"""

from importlib.util import find_spec

from opstrata.bench._triton._records import TARGETS, UNDEFINED, KernelFault, Launch, OverBudget

AVAILABLE = find_spec("triton") is not None

if AVAILABLE:
    from opstrata.bench._triton._compiler import cross_compile
    from opstrata.bench._triton._interpreter import interpret
    from opstrata.bench._triton._meter import work_done

__all__ = [
    "AVAILABLE",
    "TARGETS",
    "UNDEFINED",
    "KernelFault",
    "Launch",
    "OverBudget",
    "cross_compile",
    "interpret",
    "work_done",
]
