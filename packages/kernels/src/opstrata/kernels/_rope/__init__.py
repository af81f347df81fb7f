from opstrata.kernels._rope import inputs as inputs
from opstrata.kernels._rope.op import rope

__all__ = ["rope"]
