"""Tensor formats, input generators and shapes for torch kernels."""

from opstrata.signatures._generators import (
    Cost,
    InputGenerator,
    get_input_generator,
    set_input_generator,
)
from opstrata.signatures._shapes import (
    get_benchmark_shapes,
    get_standard_shapes,
    set_benchmark_shapes,
    set_standard_shapes,
)

__all__ = [
    "Cost",
    "InputGenerator",
    "get_benchmark_shapes",
    "get_input_generator",
    "get_standard_shapes",
    "set_benchmark_shapes",
    "set_input_generator",
    "set_standard_shapes",
]
