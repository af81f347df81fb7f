"""Run and build Triton kernels with no GPU.

Triton has no public way to do either, so this folder, and no other, uses its private names.
"""

from opstrata.bench._triton._compiler import TARGETS, Launch, cross_compile
from opstrata.bench._triton._interpreter import Run, interpret
from opstrata.bench._triton._memory import KernelFault, OverBudget

__all__ = ["TARGETS", "KernelFault", "Launch", "OverBudget", "Run", "cross_compile", "interpret"]
