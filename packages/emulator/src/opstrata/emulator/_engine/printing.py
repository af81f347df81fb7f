"""`tl.device_print`, in the layout that a GPU gives it."""

import ctypes
import itertools
import math
from typing import Any

from opstrata.emulator._lowering.program import Instruction

_LANE_TYPES: dict[str, Any] = {"f": ctypes.c_double, "i": ctypes.c_int64, "u": ctypes.c_uint64}


def print_lanes(instruction: Instruction, program: tuple[int, ...], address: int | None) -> None:
    """One line for each lane of the 64-bit register at `address`, if there is one."""
    operation = instruction.operation
    prefix = operation.string("prefix")
    if address is None:
        print(f"pid {program}{prefix}")
        return
    numbers = [option for option in instruction.options if isinstance(option, int)]
    operand, sort, hex_digits, *shape = numbers
    if len(operation.operands) > 1:
        prefix += f"(operand {operand}) "
    values = (_LANE_TYPES[chr(sort)] * math.prod(shape)).from_address(address)
    widths = [len(str(size - 1)) for size in shape]
    for index, value in zip(itertools.product(*map(range, shape)), values, strict=True):
        place = ", ".join(f"{i:{width}}" for i, width in zip(index, widths, strict=True))
        text = f"{value:f}" if isinstance(value, float) else str(value)
        if hex_digits:
            text = f"0x{value:0{hex_digits}x}"
        print(f"pid {program} idx ({place}){prefix}{text}")
