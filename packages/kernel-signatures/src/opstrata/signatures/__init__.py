"""Tensor formats, input generators and shapes for torch kernels."""

from opstrata.signatures._formats import (
    MXFP8_BLOCK_SCALE,
    ScaleFormat,
    TensorFormat,
    dense_tensor_format,
    tensor_format,
)
from opstrata.signatures._generators import (
    Cost,
    InputGenerator,
    get_input_generator,
    set_input_generator,
)
from opstrata.signatures._quantize import dequantize, quantize
from opstrata.signatures._shapes import (
    get_benchmark_shapes,
    get_standard_shapes,
    set_benchmark_shapes,
    set_standard_shapes,
)
from opstrata.signatures._signature import FormatSignature, format_signature, format_signatures

__all__ = [
    "MXFP8_BLOCK_SCALE",
    "Cost",
    "FormatSignature",
    "InputGenerator",
    "ScaleFormat",
    "TensorFormat",
    "dense_tensor_format",
    "dequantize",
    "format_signature",
    "format_signatures",
    "get_benchmark_shapes",
    "get_input_generator",
    "get_standard_shapes",
    "quantize",
    "set_benchmark_shapes",
    "set_input_generator",
    "set_standard_shapes",
    "tensor_format",
]
