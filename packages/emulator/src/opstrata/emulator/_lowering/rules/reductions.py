"""Rules for reductions, scans and `map_elementwise`, which all apply a function of scalars."""

import math
from collections.abc import Callable, Sequence

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import Type
from opstrata.emulator._lowering.builder import Builder
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.rules.control import run_region
from opstrata.emulator._lowering.translator import LANEWISE, Translator, rule

# Takes the left values and then the right ones.
Combine = Callable[[list[Value]], list[Value]]


def reduce(to: Builder, values: Sequence[Value], axis: int, combine: Combine) -> list[Value]:
    """Fold the axis in half until one lane is left, as a tree of threads does."""
    outer, length, inner = _around(values[0].shape, axis)
    folded = list(values)
    while length > 1:
        length //= 2
        half = length * inner
        left = [to.strided(value, [outer, half], [2 * half, 1]) for value in folded]
        right = [to.strided(value, [outer, half], [2 * half, 1], half) for value in folded]
        folded = combine(left + right)
    return folded


@rule("tt.reduce")
def _reduce(to: Translator, operation: Operation, *values: Value) -> list[Value]:
    def combine(operands: list[Value]) -> list[Value]:
        return _map(to, operation, operands, [value.type for value in values])

    return reduce(to, values, operation.integer("axis"), combine)


@rule("tt.scan")
def _scan(to: Translator, operation: Operation, *values: Value) -> list[Value]:
    """Each step joins pairs of finished blocks, by adding the first's total to all the second."""
    outer, length, inner = _around(values[0].shape, operation.integer("axis"))

    def in_scan_order(value: Value) -> Value:
        if not operation.flag("reverse"):
            return value
        strides = [length * inner, -inner, 1]
        return to.strided(value, [outer, length, inner], strides, (length - 1) * inner)

    running = [to.variable(value.type) for value in values]
    to.assign(running, [in_scan_order(value) for value in values])
    block = 1
    while block < length:
        pairs, span = outer * length // (2 * block), block * inner
        shape, strides = [pairs, block, inner], [2 * span, inner, 1]
        totals = [to.strided(value, shape, [2 * span, 0, 1], span - inner) for value in running]
        seconds = [to.strided(value, shape, strides, span) for value in running]
        joined = _map(to, operation, totals + seconds, [value.type for value in values])
        for variable, value in zip(running, joined, strict=True):
            to.overwrite(variable, value, strides, span)
        block *= 2
    return [in_scan_order(value) for value in running]


@rule("tt.map_elementwise")
def _map_elementwise(to: Translator, operation: Operation, *values: Value) -> list[Value]:
    pack = operation.integer("pack", default=1)
    grouped = [value.reshaped([value.type.lanes // pack, pack]) for value in values]
    operands = [member for value in grouped for member in to.unstack(value)]
    types = [type_ for type_ in operation.result_types for _ in range(pack)]
    results = _map(to, operation, operands, types)
    return [to.stack(results[start : start + pack]) for start in range(0, len(results), pack)]


def _map(
    to: Translator, operation: Operation, operands: list[Value], result_types: Sequence[Type]
) -> list[Value]:
    """Apply the operation's function to each lane: to all at once if it has no branch."""
    (region,), shape = operation.regions, operands[0].shape
    if len(region) == 1 and all(each.name in LANEWISE for each in region[0].operations[:-1]):
        return to.run_block(region[0], operands, shape)

    results = [to.blank(type_.shaped(shape)) for type_ in result_types]

    def one_lane(state: list[Value]) -> list[Value]:
        (lane,) = state
        scalars = [to.compute("get_lane", v.type.shaped(()), v, lane) for v in operands]
        returned = run_region(to, region, scalars, [type_.shaped(()) for type_ in result_types])
        for result, scalar in zip(results, returned, strict=True):
            to.execute("set_lane", result, scalar, lane)
        return [to.apply("add", lane, 1)]

    def has_more(state: list[Value]) -> Value:
        return to.apply("lt", state[0], math.prod(shape))

    to.loop([to.bits(Type("i32"), 0)], has_more, one_lane, is_counted=True)
    return results


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The shape as three axes, with `axis` in the middle."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
