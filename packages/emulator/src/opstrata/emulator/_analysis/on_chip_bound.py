"""An upper bound on a kernel's shared and tensor memory, from its IR before it has layouts.

It counts everything that could be there, as if all were there at once.
"""

import math

from opstrata.emulator._analysis.limits import OnChip
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import POINTER, Type

_DOTS = ("tt.dot", "tt.dot_scaled")
_ACROSS_THREADS = ("tt.reduce", "tt.scan", "tt.gather", "tt.histogram")
_BYTES_FOR_A_THREAD = 64  # In one round of a change of layout, for a tensor of one dimension.
_BYTES_OF_BARRIERS = 1024
_PADDING = 1.125  # Against bank conflicts.
_TENSOR_MEMORY_ROWS = 128


def on_chip_bound(
    module: Operation, threads: int, stages: int, has_descriptors: bool, has_tensor_memory: bool
) -> OnChip:
    types: dict[str, Type] = {}
    held = scratch = columns = 0
    for operation in module.walk():
        for block in (block for region in operation.regions for block in region):
            types.update(block.arguments)
        types.update(zip(operation.results, operation.result_types, strict=True))
        operands = [types[name] for name in operation.operands if name in types]
        scratch = max(scratch, _scratch_bytes(operation, operands, threads))
        if operation.name == "scf.for":
            held += _pipelined_bytes(operation, stages, has_descriptors)
        elif operation.name in _DOTS:
            held += _operand_bytes(operation, operands)
            columns += _tensor_columns(operation, operands)
        elif has_descriptors and operation.name == "tt.load":
            held += _bytes(operation.type)
        elif has_descriptors and operation.name in ("tt.store", "tt.atomic_rmw"):
            held += _bytes(operands[1])
    shared = int(_PADDING * (held + scratch)) + _BYTES_OF_BARRIERS
    return OnChip(shared, columns if has_tensor_memory else 0)


def _bytes(type_: Type) -> int:
    return type_.lanes * type_.width


def _pipelined_bytes(loop: Operation, stages: int, has_descriptors: bool) -> int:
    """Each load that is fetched ahead has a buffer for each stage."""
    inside = list(loop.walk())
    is_asked = "tt.num_stages" in loop.attributes
    if not (is_asked or has_descriptors or any(each.name in _DOTS for each in inside)):
        return 0
    loaded = sum(_bytes(each.type) for each in inside if each.name == "tt.load")
    return loaded * loop.integer("tt.num_stages", stages)


def _operand_bytes(dot: Operation, operands: list[Type]) -> int:
    """Narrow floats may be widened to 16 bits first, and a byte may hold two."""
    least_width = 4 if dot.name == "tt.dot_scaled" else 2
    factors = [*operands[:2], *operands[3:]]
    return sum(each.lanes * max(each.width, least_width) for each in factors)


def _scratch_bytes(operation: Operation, operands: list[Type], threads: int) -> int:
    """What threads hand to each other, for this operation or to change the layout of its result."""
    if operation.name in ("tt.gather", "tt.histogram"):
        return max(_bytes(operands[0]), _bytes(operation.type))
    if operation.name in _ACROSS_THREADS:
        return sum(_exchanged_bytes(each, threads) for each in operands)
    moved = [each for each in operation.result_types if each.is_float]
    if operation.name in ("tt.load", "tt.trans", "tt.reshape", "tt.atomic_rmw", *_DOTS):
        moved = operation.result_types
    elif operation.name == "tt.store":
        moved = [each for each in operands if each.element != POINTER]
    return max((_exchanged_bytes(each, threads) for each in moved), default=0)


def _exchanged_bytes(type_: Type, threads: int) -> int:
    if len(type_.shape) > 1:
        return _bytes(type_)
    return min(_bytes(type_), threads * _BYTES_FOR_A_THREAD)


def _tensor_columns(dot: Operation, operands: list[Type]) -> int:
    """Two accumulators, the first operand and the scales. A column has four bytes for each row."""
    *_, rows, columns = dot.type.shape
    first = operands[0].shape[-1] * operands[0].width // 4
    scales = sum(_bytes(each) for each in operands[3:]) // 32
    return math.ceil(rows / _TENSOR_MEMORY_ROWS) * (2 * columns + first) + scales
