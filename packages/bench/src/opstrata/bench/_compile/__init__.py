"""Build an op's kernels for GPUs that are not here."""

from opstrata.bench._compile._building import compile_kernels, find_target
from opstrata.bench._compile._report import Build, CompileReport, Traffic

__all__ = ["Build", "CompileReport", "Traffic", "compile_kernels", "find_target"]
