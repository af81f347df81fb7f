"""TMA's rules for tensor descriptors, which the emulator runs as masked pointers."""

import re
from typing import Any

from opstrata.emulator._ir.types import WIDTHS
from opstrata.emulator._triton.package import Triton

_ALIGNMENT = 16  # In bytes.
_ACCESSES = ("tt.descriptor_load", "tt.descriptor_store", "tt.descriptor_reduce")


def add_checks_of_tma(triton: Triton, module: Any) -> None:
    """Follow each operation on a descriptor with a call that _lowering/rules/tma.py knows."""
    builder = triton.native.ir.builder(module.context)
    operations: list[Any] = []
    module.walk(operations.append)
    for operation in operations:
        name = operation.get_name()
        if name != "tt.make_tensor_descriptor" and name not in _ACCESSES:
            continue
        operands = [operation.get_operand(i) for i in range(operation.get_num_operands())]
        symbol = "tma_descriptor"
        if name in _ACCESSES:
            element = re.findall(r"x[su]?(i\d+|b?f\w+)[>,]", str(operands[0].get_type()))[0]
            symbol, operands = f"tma_offset_{WIDTHS[element]}", operands[-1:]
        builder.set_insertion_point_after(operation)
        builder.create_extern_elementwise("", "", symbol, operands, builder.get_int1_ty(), False)


def problem_with(descriptor: Any) -> str | None:
    """Why the driver would refuse a descriptor of the host's. Its fields can be set at any time."""
    itemsize = descriptor.base.dtype.itemsize
    *strides, last_stride = descriptor.strides
    if descriptor.base.data_ptr() % _ALIGNMENT:
        return "its base aligned to 16 bytes"
    if last_stride != 1 or any(each * itemsize % _ALIGNMENT or each < 0 for each in strides):
        return (
            f"a last stride of 1, and the others in multiples of 16 bytes, not {descriptor.strides}"
        )
    if descriptor.block_shape[-1] * itemsize < _ALIGNMENT:
        return f"a block of at least 16 bytes in the last dimension, not {descriptor.block_shape}"
    if min(descriptor.shape) <= 0:
        return f"a shape with no zero in it, not {descriptor.shape}"
    return None
