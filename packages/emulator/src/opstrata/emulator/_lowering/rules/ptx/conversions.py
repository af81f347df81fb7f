"""`cvt`."""

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.types import WIDTHS, is_float
from opstrata.emulator._lowering.program import Rounding, Value
from opstrata.emulator._lowering.rules.libdevice import TO_WHOLE, convert_rounding
from opstrata.emulator._lowering.rules.ptx.registers import ELEMENTS, PAIRS
from opstrata.emulator._lowering.rules.ptx.statements import ROUNDS, Statement, meaning
from opstrata.emulator._lowering.translator import Translator


@meaning("cvt", f"{ROUNDS} rni rzi rmi rpi rna rs sat satfinite relu")
def _convert(to: Translator, statement: Statement) -> Value:
    target, sources = statement.types[0], statement.sources()
    element = PAIRS.get(target) or ELEMENTS[target]
    # Two numbers make a pair with the first on top.
    value = to.stack([sources[1], sources[0]]) if len(sources) > 1 else sources[0]
    if "rs" in statement.modifiers:
        return _round_at_random(to, value, sources[2], element)
    if target == "tf32":
        return _round_to_tf32(to, value, statement)
    if "sat" in statement.modifiers and not value.type.is_float and not is_float(element):
        value = _clamped(to, value, element)
    if not is_float(element):
        if value.type.is_float and WIDTHS[element] == 1:
            low, high = (0, 255) if element == "u8" else (-128, 127)
            value = to.apply("minimum", to.apply("maximum", value, low), high)
        converted = convert_rounding(to, value, element, statement.rounding)
        return to.convert(converted, element[0] + "64")  # A wider register is filled by its sign.
    if statement.modifiers & {"rni", "rzi", "rmi", "rpi"}:
        value = to.apply(TO_WHOLE[statement.rounding], value)
    if "satfinite" in statement.modifiers and element in ("f16", "bf16"):
        largest = 65504.0 if element == "f16" else float.fromhex("0x1.fep127")
        value = to.apply("minimum", to.apply("maximum", value, -largest), largest)
    return to.convert(value, element, statement.rounding)


def _clamped(to: Translator, value: Value, element: str) -> Value:
    """An integer, brought into the range of another type."""
    is_signed, bits = element.startswith("i"), 8 * WIDTHS[element]
    highest = 2 ** (bits - is_signed) - 1
    if value.element.startswith("u"):
        return to.apply("umin", to.convert(value, "u64"), highest)
    wide = to.apply("min", to.convert(value, "i64"), min(highest, 2**63 - 1))
    return to.apply("max", wide, -highest - 1 if is_signed else 0)


def _round_to_tf32(to: Translator, value: Value, statement: Statement) -> Value:
    """To ten fraction bits. With `.rna` a tie goes away from zero."""
    bits = value.read_as("u32")
    if "rna" in statement.modifiers:
        bits = to.apply("add", bits, 0x1000)
    elif "rn" in statement.modifiers:
        is_odd = to.apply("and", to.apply("ushr", bits, 13), 1)
        bits = to.apply("add", bits, to.apply("add", is_odd, 0xFFF))
    rounded = to.apply("and", bits, ~0x1FFF).read_as("f32")
    if "satfinite" in statement.modifiers:
        largest = float.fromhex("0x1.ffcp127")
        rounded = to.apply("minimum", to.apply("maximum", rounded, -largest), largest)
    return to.select(to.apply("unordered", value, value), value, rounded)


def _round_at_random(to: Translator, pair: Value, random_bits: Value, element: str) -> Value:
    """Add noise to the bits that will be dropped, and drop them. Each number has 16 random bits."""
    if element not in ("f16", "bf16"):
        raise Unsupported(f"the emulator cannot round to {element} at random")
    noise = to.convert(to.repack(random_bits, pair.type.of("u16")), "u32")
    noise = to.apply("and", noise, 0x1FFF if element == "f16" else 0xFFFF)
    noisy = to.apply("add", pair.read_as("u32"), noise).read_as("f32")
    is_finite = to.apply("lt", to.magnitude(pair), float("inf"))
    return to.convert(to.select(is_finite, noisy, pair), element, Rounding.TOWARD_ZERO)
