from opstrata.kernels._varlen_attention import inputs as inputs
from opstrata.kernels._varlen_attention.op import varlen_attention

__all__ = ["varlen_attention"]
