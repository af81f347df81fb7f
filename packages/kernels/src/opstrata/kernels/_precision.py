"""The precision in which references compute."""

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """As float32. float64 stays as it is, so that a reference can judge a float32 kernel."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in their own dtype, which an enclosing autocast would narrow."""
    kind = left.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return left @ right
    with torch.autocast(kind, enabled=False):
        return left @ right
