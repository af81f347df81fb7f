"""Moves, arithmetic and comparisons."""

import math

from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.rules.ptx.registers import PAIRS
from opstrata.emulator._lowering.rules.ptx.statements import ROUNDS, Statement, meaning
from opstrata.emulator._lowering.translator import Translator


@meaning("mov")
def _move(to: Translator, statement: Statement) -> Value:
    return statement.sources()[0]


@meaning("and or xor sqrt rsqrt sin cos tanh prmt", f"{ROUNDS} approx")
def _same_name(to: Translator, statement: Statement) -> Value:
    return to.apply(statement.name, *statement.sources(), rounding=statement.rounding)


@meaning("add sub fma", f"{ROUNDS} sat relu")
def _sum(to: Translator, statement: Statement) -> Value:
    sources = statement.sources()
    if "sat" in statement.modifiers and not sources[0].type.is_float:
        wide = to.apply(statement.name, *(to.convert(each, "i64") for each in sources))
        return to.apply("min", to.apply("max", wide, -(2**31)), 2**31 - 1)
    return to.apply(statement.name, *sources, rounding=statement.rounding)


@meaning("ex2 lg2", "approx ftz")
def _base_two(to: Translator, statement: Statement) -> Value:
    return to.apply("exp2" if statement.name == "ex2" else "log2", *statement.sources())


@meaning("rcp", f"{ROUNDS} approx")
def _reciprocal(to: Translator, statement: Statement) -> Value:
    return to.apply("div", 1, *statement.sources(), rounding=statement.rounding)


@meaning("div rem", f"{ROUNDS} approx full")
def _divide(to: Translator, statement: Statement) -> Value:
    a, b = statement.sources()
    if "approx" in statement.modifiers:  # The reciprocal of a larger divisor is flushed to zero.
        is_huge = to.apply("lt", 2.0**126, to.magnitude(b))
        b = to.select(is_huge, to.apply("mul", b, math.inf), b)
    name = "u" + statement.name if a.element.startswith("u") else statement.name
    return to.apply(name, a, b, rounding=statement.rounding)


@meaning("min max", "ftz NaN xorsign abs")
def _extreme(to: Translator, statement: Statement) -> Value:
    sources, name = statement.sources(), statement.name
    if sources[0].type.is_float:
        name += "imum" if "NaN" in statement.modifiers else "num"
    elif sources[0].element.startswith("u"):
        name = "u" + name
    result, *rest = map(to.magnitude, sources) if "abs" in statement.modifiers else sources
    for value in rest:
        result = to.apply(name, result, value)
    if "xorsign" in statement.modifiers:
        return to.with_product_of_signs(result, *sources)
    return result


@meaning("mul mad", f"{ROUNDS} lo hi wide sat")
def _multiply(to: Translator, statement: Statement) -> Value:
    a, b, *addend = statement.sources()
    if a.type.is_float:
        return to.apply("fma" if addend else "mul", a, b, *addend, rounding=statement.rounding)
    if "sat" in statement.modifiers:
        raise ValueError("a saturating product of integers")
    if "wide" in statement.modifiers:
        wide = f"{a.element[0]}{16 * a.type.width}"
        a, b = to.convert(a, wide), to.convert(b, wide)
        addend = [statement.registers.read(operand, wide) for operand in statement.operands[3:]]
    high_half = "umulhi" if a.element.startswith("u") else "mulhi"
    product = to.apply(high_half if "hi" in statement.modifiers else "mul", a, b)
    return to.apply("add", product, *addend) if addend else product


@meaning("copysign")
def _copy_sign(to: Translator, statement: Statement) -> Value:
    sign, magnitude = statement.sources()
    return to.apply("copysign", magnitude, sign)


@meaning("abs neg not", "ftz")
def _change_sign(to: Translator, statement: Statement) -> Value:
    (value,) = statement.sources()
    if statement.name == "abs":
        return to.magnitude(value)
    if statement.name == "not":
        return to.apply("xor", value, 1 if statement.types == ["pred"] else -1)
    return to.negate(value) if value.type.is_float else to.apply("sub", 0, value)


_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_JOINS = {"and", "or", "xor"}


@meaning("setp", "eq ne lt le gt ge equ neu ltu leu gtu geu num nan lo ls hi hs and or xor ftz")
def _set_predicate(to: Translator, statement: Statement) -> Value:
    (relation,), (a, b) = statement.modifiers - _JOINS - {"ftz"}, statement.sources(2)
    if statement.types[0] in PAIRS:
        raise ValueError("a pair sets two predicates")
    result = _compare(to, _UNSIGNED.get(relation, relation), a, b)
    for join in statement.modifiers & _JOINS:
        result = to.apply(join, result, statement.registers.predicate(statement.operands[3]))
    return result


def _compare(to: Translator, relation: str, a: Value, b: Value) -> Value:
    if relation in ("nan", "num"):
        return to.apply("xor", to.apply("unordered", a, b), int(relation == "num"))
    if relation.endswith("u"):
        return to.apply("or", _compare(to, relation[:-1], a, b), to.apply("unordered", a, b))
    if relation in ("gt", "ge"):
        return _compare(to, "l" + relation[1], b, a)
    if relation == "ne" and a.type.is_float:
        return to.apply("or", to.apply("lt", a, b), to.apply("lt", b, a))
    is_unsigned = a.element.startswith("u") and relation in ("lt", "le")
    return to.apply("u" + relation if is_unsigned else relation, a, b)


@meaning("testp", "finite infinite number notanumber")
def _test(to: Translator, statement: Statement) -> Value:
    (value,), (test,) = statement.sources(), statement.modifiers
    relation = {"finite": "lt", "infinite": "eq", "number": "num", "notanumber": "nan"}[test]
    return _compare(to, relation, to.magnitude(value), to.constant(value.type, math.inf))


@meaning("selp")
def _select(to: Translator, statement: Statement) -> Value:
    return to.select(statement.registers.predicate(statement.operands[3]), *statement.sources(2))
