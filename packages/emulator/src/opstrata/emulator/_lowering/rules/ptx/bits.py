"""Counts, shifts and fields of bits."""

from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.rules.ptx.registers import integer
from opstrata.emulator._lowering.rules.ptx.statements import Statement, meaning
from opstrata.emulator._lowering.translator import Translator


@meaning("popc clz brev")
def _count_bits(to: Translator, statement: Statement) -> Value:
    return to.apply(statement.name, *statement.sources())


@meaning("shl shr")
def _shift(to: Translator, statement: Statement) -> Value:
    value, amount = statement.sources()
    is_logical = statement.name == "shr" and value.element.startswith("u")
    return to.apply("ushr" if is_logical else statement.name, value, amount)


@meaning("shf", "l r wrap clamp")
def _funnel_shift(to: Translator, statement: Statement) -> Value:
    low, high, amount = statement.sources()
    wraps = "wrap" in statement.modifiers
    amount = to.apply("and", amount, 31) if wraps else to.apply("umin", amount, 32)
    if "l" in statement.modifiers:
        amount = to.apply("sub", 32, amount)
    both = to.repack(to.stack([low, high]), low.type.of("u64"))
    return to.convert(to.apply("ushr", both, to.convert(amount, "u64")), "u32")


@meaning("lop3")
def _look_up_bits(to: Translator, statement: Statement) -> Value:
    """Bit n of the table is the result for the bits of a, b and c that spell n."""
    inputs, table = statement.sources()[:3], integer(statement.operands[4])
    if table is None:
        raise ValueError("the table is an expression")
    result = to.bits(inputs[0].type, 0)
    for row in range(8):
        if table >> row & 1:
            term = to.bits(result.type, -1)
            for value, weight in zip(inputs, (4, 2, 1), strict=True):
                term = to.apply("and", term, value if row & weight else to.apply("xor", value, -1))
            result = to.apply("or", result, term)
    return result


@meaning("v_and_or_b32")
def _and_or(to: Translator, statement: Statement) -> Value:
    a, b, c = (statement.registers.read(operand, "u32") for operand in statement.operands[1:])
    return to.apply("or", to.apply("and", a, b), c)


@meaning("bfe")
def _extract_field(to: Translator, statement: Statement) -> Value:
    """A signed field is extended by its top bit."""
    value, start, length = statement.sources()
    start, length, bits = (
        to.apply("and", start, 255),
        to.apply("and", length, 255),
        8 * value.type.width,
    )
    shift = "ushr" if value.element.startswith("u") else "shr"
    spare = to.apply("max", to.apply("sub", bits, length), 0)
    return to.apply(shift, to.apply("shl", to.apply(shift, value, start), spare), spare)


@meaning("bfi")
def _insert_field(to: Translator, statement: Statement) -> Value:
    field, value, start, length = statement.sources()
    start, length = to.apply("and", start, 255), to.apply("and", length, 255)
    mask = to.apply("shl", to.apply("sub", to.apply("shl", 1, length), 1), start)
    changed = to.apply("xor", value, to.apply("shl", field, start))
    return to.apply("xor", value, to.apply("and", changed, mask))
