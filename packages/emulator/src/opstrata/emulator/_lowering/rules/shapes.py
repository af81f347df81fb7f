"""Rules for the operations that make lanes or move them about."""

import math

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import Translator, rule


@rule("tt.make_range")
def _range(to: Translator, operation: Operation) -> Value:
    return to.compute("range", operation.type, options=[operation.integer("start")])


@rule("tt.get_program_id")
def _program_id(to: Translator, operation: Operation) -> Value:
    return to.observe("program_id", operation.type, operation.integer("axis"))


@rule("tt.get_num_programs")
def _grid_size(to: Translator, operation: Operation) -> Value:
    return to.compute("grid_size", operation.type, options=[operation.integer("axis")])


@rule("tt.reshape", "tt.expand_dims", "tt.unsplat")
def _reshape(to: Translator, operation: Operation, value: Value) -> Value:
    return value


@rule("tt.splat", "tt.broadcast")
def _broadcast(to: Translator, operation: Operation, value: Value) -> Value:
    return to.broadcast(value, operation.type.shape)


@rule("tt.trans")
def _permute(to: Translator, operation: Operation, value: Value) -> Value:
    return to.permute(value, operation.integers("order"))


@rule("tt.join")
def _join(to: Translator, operation: Operation, *parts: Value) -> Value:
    return to.stack(parts)


@rule("tt.split")
def _split(to: Translator, operation: Operation, value: Value) -> list[Value]:
    return to.unstack(value)


@rule("tt.cat")
def _concatenate(to: Translator, operation: Operation, first: Value, second: Value) -> Value:
    lanes = first.type.lanes
    return to.permute(to.stack([first.reshaped([lanes]), second.reshaped([lanes])]), [1, 0])


@rule("tt.gather")
def _gather(to: Translator, operation: Operation, source: Value, indices: Value) -> Value:
    axis = operation.integer("axis")
    options = [source.shape[axis], indices.shape[axis], math.prod(indices.shape[axis + 1 :])]
    return to.compute("gather", operation.type, source, to.convert(indices, "i64"), options=options)


@rule("tt.histogram")
def _histogram(
    to: Translator, operation: Operation, values: Value, mask: Value | None = None
) -> Value:
    mask = mask or to.bits(values.type.of("i1"), 1)
    return to.compute("histogram", operation.type, to.convert(values.unsigned(), "i64"), mask)
