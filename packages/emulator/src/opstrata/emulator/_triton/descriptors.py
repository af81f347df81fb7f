"""TMA's rules for tensor descriptors, which the emulator runs as masked pointers."""

import re
from collections.abc import Iterator
from typing import Any

from opstrata.emulator._ir.types import WIDTHS
from opstrata.emulator._triton.package import Triton

_ALIGNMENT = 16  # In bytes.
_MOST_STRIDE = 2**40  # In bytes.
_WRITES = ("tt.descriptor_store", "tt.descriptor_reduce")
_BY_ROWS = ("tt.descriptor_gather", "tt.descriptor_scatter")


def add_checks_of_tma(triton: Triton, module: Any, arch: int) -> None:
    """Follow each operation on a descriptor with calls that _lowering/rules/tma.py knows."""
    builder = triton.native.ir.builder(module.context)
    operations: list[Any] = []
    module.walk(operations.append)
    for operation in operations:
        if "descriptor" not in operation.get_name():
            continue
        operands = [operation.get_operand(i) for i in range(operation.get_num_operands())]
        for symbol, checked in _checks(operation.get_name(), operands, arch):
            builder.set_insertion_point_after(operation)
            builder.create_extern_elementwise("", "", symbol, checked, builder.get_int1_ty(), False)


def _checks(name: str, operands: list[Any], arch: int) -> Iterator[tuple[str, list[Any]]]:
    if name == "tt.make_tensor_descriptor":
        yield "tma_descriptor", operands
    elif name == "tt.descriptor_load" or name in _WRITES:
        yield f"tma_offset_{_itemsize(operands[0])}", operands[-1:]
    elif name in _BY_ROWS and arch >= 100:
        yield f"tma_offset_{_itemsize(operands[0])}", operands[2:3]
    if name in _WRITES:
        yield "tma_corner", operands[2:]


def _itemsize(descriptor: Any) -> int:
    return WIDTHS[re.findall(r"x[su]?(i\d+|b?f\w+)[>,]", str(descriptor.get_type()))[0]]


def problem_with(descriptor: Any) -> str | None:
    """Why the driver would refuse a descriptor of the host's. Its fields can be set at any time."""
    itemsize = descriptor.base.dtype.itemsize
    *strides, last_stride = descriptor.strides
    if descriptor.base.data_ptr() % _ALIGNMENT:
        return "its base aligned to 16 bytes"
    steps = [each * itemsize for each in strides]
    if any(not 0 <= step < _MOST_STRIDE for step in steps):
        return f"strides from 0 to 2^40 bytes, not {descriptor.strides}"
    if last_stride != 1 or any(step % _ALIGNMENT for step in steps):
        return (
            f"a last stride of 1, and the others in multiples of 16 bytes, not {descriptor.strides}"
        )
    if descriptor.block_shape[-1] * itemsize < _ALIGNMENT:
        return f"a block of at least 16 bytes in the last dimension, not {descriptor.block_shape}"
    if min(descriptor.shape) <= 0:
        return f"a shape with no zero in it, not {descriptor.shape}"
    return None
