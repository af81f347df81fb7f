"""Rules for `tl.dot` and `tl.dot_scaled`."""

import math

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import FLOAT8
from opstrata.emulator._lowering.program import Instruction, Value
from opstrata.emulator._lowering.tensor_cores import (
    SHORT_SUM_BITS,
    TensorCore,
    tensor_core,
    uses_wgmma_for_fp8,
)
from opstrata.emulator._lowering.translator import Translator, rule

# In Triton's InputPrecision. Its own pass has already split up tf32x3, bf16x3 and bf16x6.
_TF32 = 0
# By their numbers in Triton's ScaleDotElemType.
_SCALED_FORMATS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "f4E2M1FN", 5: "bf16", 6: "f16"}
# How float32 operands become tf32, if they do.
_CUT, _ROUNDED_BEFORE = 1, 2


@rule("tt.dot")
def _dot(to: Translator, operation: Operation, a: Value, b: Value, start: Value) -> Value:
    tf32, depth = _tf32_of(to, operation, a), operation.integer("maxNumImpreciseAcc")
    if start.element in ("i32", "f64") or (a.element == "f32" and not tf32):
        return _multiply(to, a, b, start, TensorCore())
    core = tensor_core(to.target, a.element, b.element, start.type, depth)
    is_short = a.element in FLOAT8 and uses_wgmma_for_fp8(to.target, start.type, depth)
    if is_short and start.element == "f32" and depth <= a.shape[-1]:
        return _multiply_in_parts(to, a, b, start, core, depth)
    return _multiply(to, a, b, start, core, tf32)


def _tf32_of(to: Translator, dot: Operation, a: Value) -> int:
    if a.element != "f32" or dot.integer("inputPrecision", default=-1) != _TF32:
        return 0
    for name in dot.operands[:2]:
        definition = to.definitions.get(name)
        if definition is not None and ".tf32." in definition.attributes.get("asm_string", ""):
            return _ROUNDED_BEFORE
    return _CUT


def is_tf32_dot(instruction: Instruction) -> bool:
    """Whether it cuts its operands short. A part of a tf32x3 product does not count."""
    return instruction.opcode == "dot.f32" and instruction.options[4] == _CUT


def has_short_sums(instruction: Instruction) -> bool:
    """Whether it is a dot that keeps as few bits as Hopper's of fp8."""
    return instruction.opcode == "dot.f32" and instruction.options[7] == SHORT_SUM_BITS


def _multiply(
    to: Translator, a: Value, b: Value, start: Value, core: TensorCore, tf32: int = 0
) -> Value:
    working = start.element if start.element in ("i32", "f64") else "f32"
    *batch, rows, columns = start.shape
    options = [math.prod(batch), rows, columns, a.shape[-1], tf32, *core]
    inputs = [to.convert(value, working) for value in (a, b, start)]
    result = to.compute(f"dot.{working}", start.type.of(working), *inputs, options=options)
    return to.convert(result, start.element)


def _multiply_in_parts(
    to: Translator, a: Value, b: Value, total: Value, core: TensorCore, step: int
) -> Value:
    """Each `step` values of k are summed from zero, and then added to the total in float32."""
    (rows, depth), columns = a.shape, b.shape[1]
    step = -(-step // core.block) * core.block
    for first in range(0, depth, step):
        length = min(step, depth - first)
        left = to.strided(a, [rows, length], [depth, 1], first)
        right = to.strided(b, [length, columns], [columns, 1], first * columns)
        total = to.apply("add", total, _multiply(to, left, right, to.bits(total.type, 0), core))
    return total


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
    a, b = _scaled(to, a, a_scale), _transposed(to, _scaled(to, b, b_scale))
    return _multiply(to, a, b, start, tensor_core(to.target, "bf16", "bf16", start.type, 0))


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
