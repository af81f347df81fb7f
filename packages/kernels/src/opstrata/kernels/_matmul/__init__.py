from opstrata.kernels._matmul import inputs as inputs
from opstrata.kernels._matmul.op import scaled_mm

__all__ = ["scaled_mm"]
