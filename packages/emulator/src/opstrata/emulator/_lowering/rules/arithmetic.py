"""Rules for constants, comparisons, and arithmetic that is the same on every GPU."""

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import Type
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import Translator, rule

_MATH = """acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh erf erfc expm1 log log10
    log1p log2 round sin sinh tan tanh trunc"""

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
    "arith.minsi": "min",
    "arith.maxsi": "max",
    "arith.minui": "umin",
    "arith.maxui": "umax",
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
    **{f"math.{name}": name for name in _MATH.split()},
}

# By the number of the predicate. The machine has "less", so "greater" swaps its operands.
_INTEGER_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
_SWAPPED = {"gt": "lt", "ge": "le", "ugt": "ult", "uge": "ule"}
# Predicates 0 to 7 are false for NaN. Each of the rest is the opposite of one of those.
_ORDERED_PREDICATES = ("false", "eq", "gt", "ge", "lt", "le", "ne", "ordered")
_OPPOSITES = {8: "ne", 9: "le", 10: "lt", 11: "ge", 12: "gt", 13: "eq", 14: "ordered", 15: "false"}

_SHIFTS = {"arith.shli": "shl", "arith.shrsi": "shr", "arith.shrui": "ushr"}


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


@rule(*_SHIFTS, lanewise=True)
def _shift(to: Translator, operation: Operation, value: Value, count: Value) -> Value:
    """By the width or more, NVIDIA shifts every bit out, and AMD reads the count's low bits."""
    bits, constant = 8 * value.type.width, to.number_in(operation.operands[1])
    if constant is not None and 0 <= constant < bits:
        return to.apply(_SHIFTS[operation.name], value, count)
    if constant is not None:  # LLVM sees that, and may drop whatever depends on it.
        return to.compute("undefined", operation.type)
    if to.target.is_amd:
        count = to.apply("and", count, max(bits, 16) - 1)
    elif bits == 64:
        count = to.apply("and", count, 2**32 - 1)
    return to.apply(_SHIFTS[operation.name], value, count)


@rule("arith.negf", lanewise=True)
def _negate(to: Translator, operation: Operation, value: Value) -> Value:
    return to.negate(value)


@rule("math.absf", "math.absi", lanewise=True)
def _magnitude(to: Translator, operation: Operation, value: Value) -> Value:
    return to.magnitude(value)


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
