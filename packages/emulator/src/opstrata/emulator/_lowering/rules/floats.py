"""Rules for the float operations whose results depend on the instructions that Triton picks."""

import math

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import Translator, rule

_FLUSH_THEIR_OPERAND = ("sqrt", "rsqrt", "floor", "ceil")
_FLUSH_THEIR_RESULT = ("exp2",)


def as_libdevice(to: Translator, name: str, *operands: Value) -> Value:
    """The machine's instruction, with the subnormals that libdevice's function loses."""
    if to.target.flushes_in_libdevice:
        return _flushing(to, name, *operands)
    return to.apply(name, *operands)


def _flushing(to: Translator, name: str, *operands: Value) -> Value:
    if name in _FLUSH_THEIR_OPERAND:
        return to.apply(name, *map(to.flushed, operands))
    result = to.apply(name, *operands)
    return to.flushed(result) if name in _FLUSH_THEIR_RESULT else result


@rule("math.floor", "math.ceil", lanewise=True)
def _whole(to: Translator, operation: Operation, value: Value) -> Value:
    return as_libdevice(to, operation.name.removeprefix("math."), value)


@rule("math.sqrt", "math.rsqrt", "math.exp2", lanewise=True)
def _approximate(to: Translator, operation: Operation, value: Value) -> Value:
    function = _flushing if to.target.is_amd else as_libdevice
    return function(to, operation.name.removeprefix("math."), value)


@rule("math.exp", lanewise=True)
def _exponential(to: Translator, operation: Operation, value: Value) -> Value:
    """The product is rounded, so the error grows with the operand."""
    if value.element == "f32":
        return to.apply("exp2", to.apply("mul", value, math.log2(math.e)))
    return to.apply("exp", value)


@rule("math.fma", lanewise=True)
def _fused(to: Translator, operation: Operation, *operands: Value) -> Value:
    if to.target.is_amd and operation.type.element == "bf16":
        return to.convert(to.apply("fma", *(to.convert(each, "f32") for each in operands)), "bf16")
    return to.apply("fma", *operands)


@rule("arith.remf", lanewise=True)
def _remainder(to: Translator, operation: Operation, a: Value, b: Value) -> Value:
    """NVIDIA's comes from the rounded quotient, so it may be negative, or far too large."""
    if to.target.is_amd:
        return to.apply("fmod", a, b)
    working = "f64" if a.element == "f64" else "f32"
    a, b = to.convert(a, working), to.convert(b, working)
    quotient = to.apply("trunc", to.apply("div", a, b))
    rest = to.apply("fma", to.negate(quotient), b, a)
    result = to.select(to.apply("eq", to.magnitude(b), math.inf), a, rest)
    return to.convert(result, operation.type.element)


@rule("tt.clampf", lanewise=True)
def _clamp(to: Translator, operation: Operation, value: Value, low: Value, high: Value) -> Value:
    smaller, larger = "minnum", "maxnum"
    if operation.integer("propagateNan"):
        smaller, larger = "minimum", "maximum"
    if _has_symmetric_clamp(to, value.element) and _are_opposite(to, *operation.operands[1:]):
        # One `min.xorsign.abs`, which takes NaN to the upper bound.
        magnitude = to.apply(smaller, to.magnitude(value), to.magnitude(high))
        return to.with_product_of_signs(magnitude, value, high)
    return to.apply(smaller, to.apply(larger, value, low), high)


def _has_symmetric_clamp(to: Translator, element: str) -> bool:
    return to.target.is_nvidia_from(90) and (element != "bf16" or to.target.release >= (3, 9))


def _are_opposite(to: Translator, low: str, high: str) -> bool:
    """As far as the compiler sees it."""
    if (bound := to.number_in(high)) is not None:
        return to.number_in(low) == -bound
    of_low, of_high = to.definitions.get(low), to.definitions.get(high)
    if of_low is None:
        return False
    if of_low.name == "arith.negf":
        return of_low.operands == [high]
    if of_low.name == "arith.subf":
        return to.number_in(of_low.operands[0]) == 0 and of_low.operands[1] == high
    if of_high is None or not of_low.name == of_high.name == "tt.splat":
        return False
    return to.target.release >= (3, 7) and _are_opposite(to, *of_low.operands, *of_high.operands)
