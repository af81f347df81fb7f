from opstrata.kernels._attention import inputs as inputs
from opstrata.kernels._attention.op import paged_attention

__all__ = ["paged_attention"]
