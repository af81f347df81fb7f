"""Rules for casts. The builder converts as PTX does, and AMD differs at the edges."""

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import WIDTHS
from opstrata.emulator._lowering.program import Rounding, Value
from opstrata.emulator._lowering.translator import Translator, rule

_TOWARD_ZERO = 0  # In Triton's RoundingMode.


@rule(
    "arith.extsi", "arith.trunci", "arith.index_cast", "arith.extf", "arith.truncf", lanewise=True
)
def _convert(to: Translator, operation: Operation, value: Value) -> Value:
    return to.convert(value, operation.type.element)


@rule("arith.extui", "arith.index_castui", lanewise=True)
def _convert_from_unsigned(to: Translator, operation: Operation, value: Value) -> Value:
    return to.convert(value.unsigned(), operation.type.element)


@rule("tt.fp_to_fp", lanewise=True)
def _convert_float(to: Translator, operation: Operation, value: Value) -> Value:
    if operation.integer("rounding", default=-1) == _TOWARD_ZERO:
        return to.convert(value, operation.type.element, Rounding.TOWARD_ZERO)
    if operation.type.element == "f8E5M2" and _has_rough_e5m2(to) and value.element != "bf16":
        bits = to.convert(value, "f16", Rounding.TOWARD_ZERO).read_as("u16")
        return to.convert(to.apply("ushr", to.apply("add", bits, 0x80), 8), "u8")
    return to.convert(value, operation.type.element)


def _has_rough_e5m2(to: Translator) -> bool:
    """With no instruction for it, older releases round a tie away from zero, and overflow."""
    return not to.target.is_amd and not to.target.is_nvidia_from(89) and to.target.release < (3, 9)


@rule("arith.bitcast", "tt.bitcast", lanewise=True)
def _bitcast(to: Translator, operation: Operation, value: Value) -> Value:
    return value


@rule("arith.sitofp", "arith.uitofp", lanewise=True)
def _integer_to_float(to: Translator, operation: Operation, value: Value) -> Value:
    if operation.name == "arith.uitofp":
        value = value.unsigned()
    if operation.type.element == "bf16" and not to.target.is_nvidia_from(90):
        value = to.convert(value, "f32")  # It has no instruction for this, and so rounds twice.
    return to.convert(value, operation.type.element)


@rule("arith.fptosi", "arith.fptoui", lanewise=True)
def _float_to_integer(to: Translator, operation: Operation, value: Value) -> Value:
    sign = "u" if operation.name == "arith.fptoui" else "i"
    element = sign + operation.type.element[1:]
    if not to.target.is_amd:
        return to.convert(value, element)
    # Triton widens a float16 first, and LLVM takes that step out again.
    definition = to.definitions.get(operation.operands[0])
    if definition is not None and definition.name == "arith.extf":
        narrow = to.broadcast(to.values[definition.operands[0]], value.shape)
        value = narrow if narrow.element == "f16" else value
    return _to_integer_on_amd(to, value, element)


def _to_integer_on_amd(to: Translator, value: Value, element: str) -> Value:
    """Its instructions saturate at 32 bits, or from float16 at 16, and give zero for NaN."""
    sign, width = element[0], WIDTHS[element]
    if width == 8 and value.element != "f16":
        return _to_64_bits_on_amd(to, value, sign)
    bits = "16" if value.element == "f16" and width <= 2 else "32"
    return to.convert(_saturated(to, value, ("i" if width == 1 else sign) + bits), element)


def _saturated(to: Translator, value: Value, element: str) -> Value:
    is_nan = to.apply("unordered", value, value)
    return to.convert(to.select(is_nan, to.constant(value.type, 0), value), element)


def _to_64_bits_on_amd(to: Translator, value: Value, sign: str) -> Value:
    """Each half is converted on its own. Of a signed float32, it is the magnitude's halves."""
    is_double = value.element == "f64"
    whole = to.apply("trunc", value if is_double else to.convert(value, "f32"))
    by_magnitude = sign == "i" and not is_double
    number = to.magnitude(whole) if by_magnitude else whole
    high = to.apply("floor", to.apply("mul", number, 2.0**-32))
    low = to.apply("fma", high, -(2.0**32), number)
    halves = [_saturated(to, low, "u32"), _saturated(to, high, f"{sign if is_double else 'u'}32")]
    result = to.repack(to.stack(halves), value.type.of("i64"))
    if by_magnitude:
        return to.select(to.apply("lt", whole, 0), to.apply("sub", 0, result), result)
    return result
