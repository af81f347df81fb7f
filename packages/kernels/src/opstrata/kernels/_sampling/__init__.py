from opstrata.kernels._sampling import inputs as inputs
from opstrata.kernels._sampling.op import sample

__all__ = ["sample"]
