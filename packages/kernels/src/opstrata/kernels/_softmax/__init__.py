from opstrata.kernels._softmax import inputs as inputs
from opstrata.kernels._softmax.op import softmax

__all__ = ["softmax"]
