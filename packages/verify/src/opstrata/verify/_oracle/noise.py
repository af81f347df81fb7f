"""Noise the size of each op's own rounding.

Replays with it show how far two right implementations can differ at each element, whatever cancels
or is amplified on the way.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opstrata.verify._oracle import aten
from opstrata.verify._oracle.tape import Slot, Step

# Noise is injected at this multiple of each rounding, and the widest swing seen is the bound.
GAIN = 4.0
# Four cuts of 2^-14 on average, all one way, before a sum of 128 products is added in float32.
HOPPER_FP8_ERROR = 2.0**-12
TF32_ERROR = 2.0**-10  # Ten fraction bits, and the rest cut off.
_CUT_PER_PRODUCT = 2.0**-24 / 16  # Half an ulp of float32 on average, for each 16 products.
_PAST_FRACTIONS = 512.0  # The noise in a score of 2^29.
_POOL = 2**19


def unit(dtype: torch.dtype) -> float:
    """The most relative error of one rounding. float64 cannot measure its own, hence a floor."""
    return max(torch.finfo(dtype).eps / 2, 2.0**-48)


@dataclass(frozen=True)
class Precision:
    """How a right kernel may compute.

    Attributes:
        narrow: The call's narrowest float of two bytes or more. Operands of a dot may round to it.
        has_tf32: Whether float32 operands of a dot may be cut to tf32.
    """

    narrow: torch.dtype
    has_tf32: bool = False


class RoundingNoise:
    """The noise of one replay. With `everywhere`, each op may round to the narrow dtype."""

    def __init__(self, seed: int, precision: Precision, everywhere: bool) -> None:
        self._precision, self._everywhere = precision, everywhere
        self._offset = seed * 7919

    def added_to_operand(self, step: Step, slot: Slot, value: Tensor) -> Tensor:
        if step.name in aten.UNORDERED_TIES and not step.is_stable:
            return value + (_finite(value).abs() + 1e-30) * 1e-12 * self._draw(value)
        if not step.rounds:
            return value
        error, narrow = _arithmetic_error(step, slot.dtype), self._precision.narrow
        if step.name in aten.DOTS and self._precision.has_tf32:
            return self._rounded(value, max(TF32_ERROR, unit(narrow)), narrow)
        if step.name in aten.DOTS and self._is_rounded_for_dot(step, slot, value):
            return self._rounded(value, max(error, unit(narrow)), narrow)
        return torch.addcmul(value, _finite(value), self._draw(value), value=error * GAIN)

    def add_to_result(self, step: Step, slot: Slot, value: Tensor, operands: list[Tensor]) -> None:
        dtype, narrow = slot.dtype, self._precision.narrow
        if step.is_final and dtype.itemsize < 4:
            dtype = torch.float32
        if self._everywhere and step.rounds and unit(narrow) > unit(dtype):
            dtype = narrow
        error = _arithmetic_error(step, dtype)
        noisy = self._rounded(value, max(error, unit(dtype)), dtype)
        if step.name in aten.ERR_NEAR_ONE:
            noisy += error * GAIN / 2 * self._draw(value)
        elif step.name in aten.ERR_NEAR_INPUT:
            noisy += _finite(operands[0]) * error * GAIN / 2 * self._draw(value)
        elif step.name in aten.BY_LOG_SUM:
            swing = _finite(operands[0]).abs() * 4 * unit(torch.float32) * GAIN
            if step.name != "_log_softmax":
                # Past all fractions the sum's logarithm is lost whole, and a sure choice has none.
                swing = swing.where(swing < _PAST_FRACTIONS, -_finite(value.log())) * value
            noisy += swing * self._draw(value)
        elif step.name in aten.MATRIX_PRODUCTS and slot.dtype != torch.float64:
            # Tensor cores cut their running sums, however much those cancel in the end.
            cuts = HOPPER_FP8_ERROR if step.multiplies_fp8 else step.terms * _CUT_PER_PRODUCT
            left, right = operands[-2:]
            running = _finite((left.square() @ right.square()).sqrt() + value.abs())
            noisy += running * cuts * GAIN * self._draw(value)
        value.copy_(noisy)

    def _is_rounded_for_dot(self, step: Step, slot: Slot, value: Tensor) -> bool:
        """Tensor cores take their operands in the narrow dtype.

        One that is exact in it may still be rounded: a query, once the scale of its scores is
        folded in, or a bias, as it is added.
        """
        if slot is step.inputs[0] and (step.feeds_dot or step.name in aten.DOTS_WITH_BIAS):
            return True
        return not torch.equal(value.to(self._precision.narrow).double(), value)

    def _rounded(self, value: Tensor, error: float, dtype: torch.dtype) -> Tensor:
        # Below the smallest normal number float16 keeps its spacing, and wider types may flush.
        least = torch.finfo(dtype).tiny / (1 if dtype == torch.float16 else error)
        magnitude = _finite(value).abs_()
        magnitude = magnitude.clamp(min=least).mul_(magnitude > 0)
        return torch.addcmul(value, magnitude, self._draw(value), value=error * GAIN)

    def _draw(self, like: Tensor) -> Tensor:
        """Uniform values from -1 to 1."""
        pool, count = _pool(like.device), like.numel()
        self._offset = (self._offset * 31 + 104729) % _POOL
        values = pool[self._offset : self._offset + min(count, _POOL)]
        if count > _POOL:
            values = values.repeat(count // _POOL + 1)[:count]
        return values.view(like.shape)


@functools.cache
def _pool(device: torch.device) -> Tensor:
    """Drawing afresh would take longer than the arithmetic."""
    rng = torch.Generator().manual_seed(0)
    uniform = torch.rand(2 * _POOL, generator=rng, dtype=torch.float64, device="cpu")
    return (uniform * 2 - 1).to(device)


def _arithmetic_error(step: Step, dtype: torch.dtype) -> float:
    """GPUs divide and take roots to two ulp. A sum errs as the root of its length."""
    error = 4 * unit(dtype if dtype == torch.float64 else torch.float32)
    return error * (1 + math.sqrt(step.terms) / 4)


def _finite(value: Tensor) -> Tensor:
    return value.nan_to_num(0, 0, 0)
