"""Rules for constants, arithmetic, comparisons and casts."""

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import Type
from opstrata.emulator._lowering.program import Rounding, Value
from opstrata.emulator._lowering.translator import Translator, rule

_MATH = (
    *(
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cbrt",
        "ceil",
        "copysign",
        "cos",
    ),
    *("cosh", "erf", "erfc", "exp", "exp2", "expm1", "floor", "fma", "log", "log10", "log1p"),
    *("log2", "round", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)

# The operations that are one instruction of the machine, and that instruction.
_INSTRUCTIONS = {
    "arith.addi": "add",
    "arith.subi": "sub",
    "arith.muli": "mul",
    "arith.divsi": "div",
    "arith.divui": "udiv",
    "arith.remsi": "rem",
    "arith.remui": "urem",
    "arith.andi": "and",
    "arith.ori": "or",
    "arith.xori": "xor",
    "arith.shli": "shl",
    "arith.shrsi": "shr",
    "arith.shrui": "ushr",
    "arith.minsi": "min",
    "arith.maxsi": "max",
    "arith.minui": "umin",
    "arith.maxui": "umax",
    "arith.divf": "div",
    "arith.remf": "fmod",
    "arith.minnumf": "minnum",
    "arith.maxnumf": "maxnum",
    "arith.minimumf": "minimum",
    "arith.maximumf": "maximum",
    "math.powf": "pow",
    "math.roundeven": "rint",
    "math.ctlz": "clz",
    "math.ctpop": "popc",
    "tt.mulhiui": "umulhi",
    "tt.approx_divf": "div",
    "tt.precise_divf": "div",
    "tt.precise_sqrt": "sqrt",
    **{f"math.{name}": name for name in _MATH},
}

# By the number of the predicate. The machine has "less", so "greater" swaps its operands.
_INTEGER_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
_SWAPPED = {"gt": "lt", "ge": "le", "ugt": "ult", "uge": "ule"}
# Predicates 0 to 7 are false for NaN. Each of the rest is the opposite of one of those.
_ORDERED_PREDICATES = ("false", "eq", "gt", "ge", "lt", "le", "ne", "ordered")
_OPPOSITES = {8: "ne", 9: "le", 10: "lt", 11: "ge", 12: "gt", 13: "eq", 14: "ordered", 15: "false"}

_TOWARD_ZERO = 0  # In Triton's RoundingMode.


@rule(*_INSTRUCTIONS, lanewise=True)
def _instruction(to: Translator, operation: Operation, *operands: Value) -> Value:
    return to.apply(_INSTRUCTIONS[operation.name], *operands)


@rule("arith.constant", lanewise=True)
def _constant(to: Translator, operation: Operation) -> Value:
    text = operation.attributes["value"].removeprefix("dense<").removesuffix(">")
    if not text.startswith(("[", '"')):
        return _literal(to, operation.type, text)
    scalar = operation.type.shaped(())
    if text.startswith('"'):
        data, width = bytes.fromhex(text[3:-1]), scalar.width
        if len(data) != operation.type.lanes * width:
            raise Unsupported("the emulator cannot read a long constant of booleans")
        patterns = [data[start : start + width] for start in range(0, len(data), width)]
        return to.stack([to.bits(scalar, int.from_bytes(each, "little")) for each in patterns])
    return to.stack([_literal(to, scalar, each.strip("[] ")) for each in text.split(",")])


def _literal(to: Translator, type_: Type, text: str) -> Value:
    if text in ("true", "false"):
        return to.bits(type_, text == "true")
    if type_.is_float and not text.startswith("0x"):
        return to.constant(type_, float(text))
    return to.bits(type_, int(text, 0))


@rule("ub.poison", lanewise=True)
def _poison(to: Translator, operation: Operation) -> Value:
    return to.compute("undefined", operation.type)


@rule("arith.mulf", lanewise=True)
def _multiply(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    (name,) = operation.results
    if to.target.fuses_multiply_add and to.use_counts[name] == 1:
        to.products[name] = a, b
    return to.apply("mul", a, b)


@rule("arith.addf", "arith.subf", lanewise=True)
def _add(to: Translator, operation: Operation, left: Value, right: Value) -> Value:
    """As the compiler does, round a product only with the sum that it goes into."""
    subtracts = operation.name == "arith.subf"
    left_factors, right_factors = (to.products.get(name) for name in operation.operands)
    if left_factors is not None:
        return to.apply("fma", *left_factors, to.negate(right) if subtracts else right)
    if right_factors is not None:
        a, b = right_factors
        return to.apply("fma", to.negate(a) if subtracts else a, b, left)
    return to.apply("sub" if subtracts else "add", left, right)


@rule("arith.negf", lanewise=True)
def _negate(to: Translator, operation: Operation, value: Value) -> Value:
    return to.negate(value)


@rule("math.absf", "math.absi", lanewise=True)
def _magnitude(to: Translator, operation: Operation, value: Value) -> Value:
    return to.magnitude(value)


@rule("tt.clampf", lanewise=True)
def _clamp(to: Translator, operation: Operation, value: Value, low: Value, high: Value) -> Value:
    if operation.integer("propagateNan"):
        return to.apply("minimum", to.apply("maximum", value, low), high)
    return to.apply("minnum", to.apply("maxnum", value, low), high)


@rule("arith.select", lanewise=True)
def _select(to: Translator, operation: Operation, *operands: Value) -> Value:
    return to.select(*operands)


@rule("arith.cmpi", lanewise=True)
def _compare_integers(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    return _compare(to, _INTEGER_PREDICATES[operation.integer("predicate")], a, b)


@rule("arith.cmpf", lanewise=True)
def _compare_floats(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    number = operation.integer("predicate")
    if number in _OPPOSITES:
        return to.apply("xor", _compare_ordered(to, _OPPOSITES[number], a, b), 1)
    return _compare_ordered(to, _ORDERED_PREDICATES[number], a, b)


def _compare_ordered(to: Translator, predicate: str, a: Value, b: Value) -> Value:
    if predicate == "false":
        return to.bits(a.type.of("i1"), 0)
    if predicate == "ordered":
        return to.apply("xor", to.apply("unordered", a, b), 1)
    if predicate == "ne":
        return to.apply("or", to.apply("lt", a, b), to.apply("lt", b, a))
    return _compare(to, predicate, a, b)


def _compare(to: Translator, predicate: str, a: Value, b: Value) -> Value:
    if predicate in _SWAPPED:
        return to.apply(_SWAPPED[predicate], b, a)
    return to.apply(predicate, a, b)


@rule(
    *("arith.extsi", "arith.trunci", "arith.index_cast", "arith.sitofp", "arith.fptosi"),
    *("arith.extf", "arith.truncf"),
    lanewise=True,
)
def _convert(to: Translator, operation: Operation, value: Value) -> Value:
    return to.convert(value, operation.type.element)


@rule("arith.extui", "arith.index_castui", "arith.uitofp", lanewise=True)
def _convert_from_unsigned(to: Translator, operation: Operation, value: Value) -> Value:
    return to.convert(value.unsigned(), operation.type.element)


@rule("arith.fptoui", lanewise=True)
def _convert_to_unsigned(to: Translator, operation: Operation, value: Value) -> Value:
    return to.convert(value, "u" + operation.type.element[1:])


@rule("tt.fp_to_fp", lanewise=True)
def _convert_float(to: Translator, operation: Operation, value: Value) -> Value:
    if operation.integer("rounding", default=-1) == _TOWARD_ZERO:
        return to.convert(value, operation.type.element, Rounding.TOWARD_ZERO)
    return to.convert(value, operation.type.element)


@rule("arith.bitcast", "tt.bitcast", lanewise=True)
def _bitcast(to: Translator, operation: Operation, value: Value) -> Value:
    return value
