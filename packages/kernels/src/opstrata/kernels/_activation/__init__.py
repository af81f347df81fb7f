from opstrata.kernels._activation import inputs as inputs
from opstrata.kernels._activation.op import gelu_and_mul, silu_and_mul

__all__ = ["gelu_and_mul", "silu_and_mul"]
