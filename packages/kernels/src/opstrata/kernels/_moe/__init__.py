from opstrata.kernels._moe import inputs as inputs
from opstrata.kernels._moe.op import fused_moe, route_experts

__all__ = ["fused_moe", "route_experts"]
