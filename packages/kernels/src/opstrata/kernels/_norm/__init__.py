from opstrata.kernels._norm import inputs as inputs
from opstrata.kernels._norm.op import fused_add_rms_norm, rms_norm

__all__ = ["fused_add_rms_norm", "rms_norm"]
