"""Rules for `tl.dot` and `tl.dot_scaled`."""

import enum
import math

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import FLOAT8
from opstrata.emulator._lowering.program import Instruction, Value
from opstrata.emulator._lowering.translator import Translator, rule

_TF32 = 0  # In Triton's InputPrecision. The other choices are all as good as float32, or nearly.
# By their numbers in Triton's ScaleDotElemType.
_SCALED_FORMATS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "f4E2M1FN", 5: "bf16", 6: "f16"}


class Accumulator(enum.IntEnum):
    """What the tensor cores lose. Mirrors `Accumulator` in dots.cpp."""

    EXACT = 0
    TF32_INPUTS = 1
    FLOAT16 = 2
    HOPPER_FP8 = 3


@rule("tt.dot")
def _dot(to: Translator, operation: Operation, a: Value, b: Value, start: Value) -> Value:
    accumulator = Accumulator.EXACT
    if start.element == "f16":
        accumulator = Accumulator.FLOAT16
    elif a.element == "f32" and operation.integer("inputPrecision", default=-1) == _TF32:
        accumulator = Accumulator.TF32_INPUTS
    elif a.element in FLOAT8 and _uses_wgmma(to, operation, a, start):
        accumulator = Accumulator.HOPPER_FP8
    return _multiply(to, a, b, start, accumulator, operation.integer("maxNumImpreciseAcc"))


def is_tf32_dot(instruction: Instruction) -> bool:
    if instruction.opcode != "dot.f32":
        return False
    *_, accumulator, _ = instruction.options
    return accumulator == Accumulator.TF32_INPUTS


def _uses_wgmma(to: Translator, operation: Operation, a: Value, start: Value) -> bool:
    """Other fp8 products go through instructions that accumulate in full float32."""
    rows, columns = start.shape[-2:]
    return (
        to.target.arch == 90
        and to.target.warps % 4 == 0
        and len(start.shape) == 2
        and rows % 64 == 0
        and columns % 8 == 0
        and a.shape[-1] >= 32
        and operation.integer("maxNumImpreciseAcc") >= 32
    )


def _multiply(
    to: Translator,
    a: Value,
    b: Value,
    start: Value,
    accumulator: Accumulator = Accumulator.EXACT,
    promotion_depth: int = 0,
) -> Value:
    working = start.element if start.element in ("i32", "f64") else "f32"
    *batch, rows, columns = start.shape
    options = [math.prod(batch), rows, columns, a.shape[-1], accumulator, promotion_depth]
    inputs = [to.convert(value, working) for value in (a, b, start)]
    result = to.compute(f"dot.{working}", start.type.of(working), *inputs, options=options)
    return to.convert(result, start.element)


@rule("tt.dot_scaled")
def _dot_scaled(
    to: Translator, operation: Operation, a: Value, b: Value, start: Value, *scales: Value
) -> Value:
    a_scale, b_scale = (
        to.values[group[0]] if group else None for group in operation.operand_groups()[3:]
    )
    # Both scales have K last, so the second operand is worked on with K last too.
    a = _unpacked(to, a, operation.integer("a_elem_type"), operation.flag("lhs_k_pack", True))
    b = _transposed(to, b)
    b = _unpacked(to, b, operation.integer("b_elem_type"), operation.flag("rhs_k_pack", True))
    return _multiply(to, _scaled(to, a, a_scale), _transposed(to, _scaled(to, b, b_scale)), start)


def _transposed(to: Translator, value: Value) -> Value:
    *batch, rows, columns = range(len(value.shape))
    return to.permute(value, [*batch, columns, rows])


def _unpacked(to: Translator, value: Value, format_number: int, is_packed_along_k: bool) -> Value:
    """The operand in float32. fp4 has two numbers in each byte, the low half first."""
    if format_number not in _SCALED_FORMATS:
        raise Unsupported("the emulator has no six-bit formats for tl.dot_scaled")
    element = _SCALED_FORMATS[format_number]
    if element != "f4E2M1FN":
        return to.convert(value.read_as(element), "f32")
    if not is_packed_along_k:
        return _transposed(to, _unpacked(to, _transposed(to, value), format_number, True))
    halves = to.stack([to.apply("and", value, 15), to.apply("ushr", value, 4)])
    halves = halves.reshaped((*value.shape[:-1], 2 * value.shape[-1]))
    return to.convert(halves.read_as(element), "f32")


def _scaled(to: Translator, value: Value, scale: Value | None) -> Value:
    if scale is None:
        return value
    factors = to.convert(scale, "f32") if scale.type.is_float else _from_e8m0(to, scale)
    group = value.shape[-1] // scale.shape[-1]
    repeated = to.broadcast(factors.reshaped((*scale.shape, 1)), (*scale.shape, group))
    return to.apply("mul", value, repeated.reshaped(value.shape))


def _from_e8m0(to: Translator, scale: Value) -> Value:
    """A byte that holds only an exponent, as float32. All ones is NaN."""
    exponent = to.convert(scale.unsigned(), "i32")
    # The least scale, 2^-127, is a subnormal float32.
    bits = to.apply("max", to.apply("shl", exponent, 23), 1 << 22)
    nan = to.constant(scale.type.of("f32"), math.nan)
    return to.select(to.apply("eq", exponent, 255), nan, bits.read_as("f32"))
