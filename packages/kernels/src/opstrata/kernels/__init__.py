"""The operator catalogue. Importing it registers each op as `opstrata::<name>`."""

from opstrata.kernels._activation import gelu_and_mul, silu_and_mul
from opstrata.kernels._inductor import warmup
from opstrata.kernels._norm import fused_add_rms_norm, rms_norm
from opstrata.kernels._rope import rope

__all__ = [
    "fused_add_rms_norm",
    "gelu_and_mul",
    "rms_norm",
    "rope",
    "silu_and_mul",
    "warmup",
]
