from opstrata.kernels._quantize import inputs as inputs
from opstrata.kernels._quantize.op import quantize_fp8

__all__ = ["quantize_fp8"]
