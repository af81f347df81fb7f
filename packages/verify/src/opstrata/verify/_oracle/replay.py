"""Run a tape again in float64, exactly or with rounding noise."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.tensors import is_number_type
from opstrata.verify._oracle import aten
from opstrata.verify._oracle.noise import RoundingNoise, unit
from opstrata.verify._oracle.tape import Slot, Step, Tape, wide

_UNWRITTEN_INTEGER = 99  # Any number that differs from the exact replay's 0.


def replay(
    tape: Tape, wanted: Sequence[Tensor], noise: RoundingNoise | None = None
) -> list[Tensor]:
    """What these tensors of the recorded run come to."""
    values = tape.starting_values()
    for step in tape.steps:
        run_step(step, values, noise)
    found = []
    for tensor in wanted:
        slot = tape.slot_of(tensor)
        # On an emulated GPU a dispatch mode sees the CPU, so that is where the tape was recorded.
        value = tensor if slot is None else values[slot.number]
        found.append(value.to(tensor.device, wide(tensor.dtype)))
    return found


def run_step(step: Step, values: dict[int, Tensor], noise: RoundingNoise | None = None) -> None:
    """Read the step's inputs from `values`, which go by slot number, and put its outputs there."""
    operands = [_operand(step, each, values, noise) for each in step.operands]
    results = None if step.reinterprets else _in_float64(step, operands)
    if results is None:
        results = _in_recorded_dtypes(step, operands)
    tensors = [each for each in operands if isinstance(each, Tensor)]
    for slot, result in zip(step.outputs, results, strict=True):
        value = values[slot.number] = result.to(wide(result.dtype))
        if step.name in aten.EMPTIES:
            _mark_unwritten(value, noise)
        elif is_number_type(slot.dtype) and (step.rounds or _narrows(step, slot)):
            if slot.dtype.itemsize == 1 and not step.is_final:
                value.copy_(value.to(slot.dtype))  # Quantising is meant, and is not an error.
            elif noise is not None:
                noise.add_to_result(step, slot, value, tensors)


def _operand(step: Step, each: Any, values: dict[int, Tensor], noise: RoundingNoise | None) -> Any:
    if not isinstance(each, Slot):
        return each
    value = values[each.number]
    if noise is None or not is_number_type(each.dtype) or each in step.outputs:
        return value
    return noise.added_to_operand(step, each, value)


def _in_float64(step: Step, operands: list[Any]) -> list[Tensor] | None:
    """None for an op that has no float64 form."""
    try:
        return step.run(
            [wide(each) if isinstance(each, torch.dtype) else each for each in operands]
        )
    except (RuntimeError, TypeError, ValueError):
        return None


def _in_recorded_dtypes(step: Step, operands: list[Any]) -> list[Tensor]:
    pairs = zip(operands, step.operands, strict=True)
    return step.run(
        [each.to(slot.dtype) if isinstance(slot, Slot) else each for each, slot in pairs]
    )


def _mark_unwritten(value: Tensor, noise: RoundingNoise | None) -> None:
    """What the reference leaves unwritten is not judged: it is NaN, or an integer that swings."""
    if value.is_floating_point():
        value.fill_(math.nan)
    else:
        value.fill_(0 if noise is None else _UNWRITTEN_INTEGER)


def _narrows(step: Step, output: Slot) -> bool:
    if step.name not in aten.CASTS:
        return False
    source = step.inputs[-1].dtype
    return is_number_type(source) and unit(source) < unit(output.dtype)
