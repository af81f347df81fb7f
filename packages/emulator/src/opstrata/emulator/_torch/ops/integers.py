"""Integer division by zero, which raises on the CPU and gives a pattern of ones on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import INTEGERS, formula, give_trait

_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    "div.Tensor_mode div.out_mode div_.Tensor_mode": torch.div,
    "floor_divide.default floor_divide.out floor_divide_.Tensor": torch.floor_divide,
    "remainder.Tensor remainder.Tensor_out remainder_.Tensor remainder.Scalar_Tensor": (
        torch.remainder
    ),
    "fmod.Tensor fmod.Tensor_out fmod_.Tensor": torch.fmod,
}


def _divide(divide: Callable[..., Tensor], dividend: Any, divisor: Any, **mode: Any) -> Tensor:
    """Either operand may be a number."""
    is_zero = torch.as_tensor(divisor) == 0
    nonzero = divisor.masked_fill(is_zero, 1) if isinstance(divisor, Tensor) else 1
    result = divide(dividend, nonzero, **mode)
    if result.is_floating_point():
        return divide(dividend, divisor, **mode)
    ones = torch.full_like(result, -1)
    if result.dtype == torch.int64:  # Operands that fit in 32 bits are divided as such.
        ones.masked_fill_(torch.as_tensor(dividend).long() >> 32 == 0, 2**32 - 1)
    return torch.where(is_zero, ones, result)


for _names, _function in _DIVISIONS.items():
    formula(_names, INTEGERS)(functools.partial(_divide, _function))
    give_trait("division", _names)
