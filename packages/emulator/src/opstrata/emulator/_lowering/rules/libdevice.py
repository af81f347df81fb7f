"""The rule for calls into NVIDIA's libdevice and AMD's device libraries."""

import functools
import math
import re
from collections.abc import Callable

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._lowering.program import ROUNDINGS, Rounding, Value
from opstrata.emulator._lowering.rules.floats import as_libdevice
from opstrata.emulator._lowering.rules.tma import check_tma
from opstrata.emulator._lowering.translator import Translator, rule

_PREFIX = re.compile(r"__(nv|ocml|ockl|triton_hip)_(fast_)?")
_AMD_TYPE = re.compile(r"_[fu](16|32|64)$")
_ROUNDED = re.compile(r"[fd]?(add|sub|mul|div|rcp|sqrt|rsqrt|ma)f?_(r[nzdu])")
_CONVERSION = re.compile(r"(\w+)2(\w+)_(r[nzdu])")
_IS_ONE_FTZ_INSTRUCTION = re.compile(
    r"__nv_(f(add|sub|mul|div|rcp|sqrt|maf)_r.|float2u?(int|ll)_r.|fmaf|saturatef|fast_fdividef)"
)
_ELEMENTS = {
    "float": "f32",
    "double": "f64",
    "int": "i32",
    "uint": "u32",
    "ll": "i64",
    "ull": "u64",
}

# How each rounding mode makes a whole number.
TO_WHOLE = {
    Rounding.NEAREST_EVEN: "rint",
    Rounding.TOWARD_ZERO: "trunc",
    Rounding.DOWN: "floor",
    Rounding.UP: "ceil",
}

# The functions that are one instruction of the machine, under the same name or another.
_SAME_NAME = """acos acosh asin asinh atan atan2 atanh brev cbrt ceil clz copysign cos cosh cospi
    cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv erfcx erfinv exp exp10 exp2 expm1 fdim ffs floor
    fma fmod hypot j0 j1 ldexp lgamma log log10 log1p log2 logb mulhi nextafter normcdf normcdfinv
    popc pow rcbrt remainder rint round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc umulhi
    y0 y1"""
_INSTRUCTIONS = {
    **{name: name for name in _SAME_NAME.split()},
    "fdivide": "div",
    "fmax": "maxnum",
    "fmin": "minnum",
    "i0": "cyl_bessel_i0",
    "i1": "cyl_bessel_i1",
    "llrint": "rint",
    "llround": "round",
    "mul64hi": "mulhi",
    "nearbyint": "rint",
    "popcount": "popc",
    "powi": "pow",
    "pown": "pow",
    "scalbn": "ldexp",
    "umul64hi": "umulhi",
}

Function = Callable[..., Value]
_FUNCTIONS: dict[str, Function] = {}


@rule("tt.extern_elementwise", lanewise=True)
def _call(to: Translator, operation: Operation, *arguments: Value) -> Value:
    symbol = operation.string("symbol")
    if symbol.startswith("tma_"):
        check_tma(to, symbol, arguments)
        return to.bits(operation.type, 1)
    if symbol == "__nv_fast_expf":
        return as_libdevice(to, "exp2", to.apply("mul", *arguments, math.log2(math.e)))
    prefix = _PREFIX.match(symbol)
    result = None
    if to.target.flushes_in_libdevice and _IS_ONE_FTZ_INSTRUCTION.fullmatch(symbol):
        arguments = tuple(map(to.flushed, arguments))
    if prefix is not None:
        result = _result(to, _AMD_TYPE.sub("", symbol[prefix.end() :]), arguments)
    if result is None:
        raise Unsupported(f"the emulator does not have the external function {symbol}")
    if "_as_" in symbol:
        return result
    if to.target.flushes_in_libdevice and _IS_ONE_FTZ_INSTRUCTION.fullmatch(symbol):
        result = to.flushed(result)
    if result.element == "i1":
        result = result.unsigned()
    return to.convert(result, operation.type.element)


def _result(to: Translator, name: str, arguments: tuple[Value, ...]) -> Value | None:
    if "_as_" in name:
        return arguments[0]
    if match := _ROUNDED.fullmatch(name):
        if match[1] == "rcp":
            return to.apply("div", 1, *arguments, rounding=ROUNDINGS[match[2]])
        instruction = "fma" if match[1] == "ma" else match[1]
        return to.apply(instruction, *arguments, rounding=ROUNDINGS[match[2]])
    if (match := _CONVERSION.fullmatch(name)) and {match[1], match[2]} <= _ELEMENTS.keys():
        value = arguments[0].read_as(_ELEMENTS[match[1]])
        return convert_rounding(to, value, _ELEMENTS[match[2]], ROUNDINGS[match[3]])
    # A last "f", "d" or "ll" names the type, which the operands show anyway.
    for stem in (name, name.removesuffix("f"), name.removesuffix("d"), name.removesuffix("ll")):
        if stem in _FUNCTIONS:
            return _FUNCTIONS[stem](to, *arguments)
        if stem in _INSTRUCTIONS:
            return as_libdevice(to, _INSTRUCTIONS[stem], *arguments)
    return None


def convert_rounding(to: Translator, value: Value, element: str, rounding: Rounding) -> Value:
    """A conversion in which the rounding mode applies to a float that becomes an integer too."""
    if value.type.is_float and element[0] in "iu":
        value = to.apply(TO_WHOLE[rounding], value)
    return to.convert(value, element, rounding)


def _function(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


@_function("abs", "llabs", "iabs", "fabs")
def _magnitude(to: Translator, x: Value) -> Value:
    return to.magnitude(x)


@_function("isnan")
def _is_nan(to: Translator, x: Value) -> Value:
    return to.apply("unordered", x, x)


@_function("isinf")
def _is_infinite(to: Translator, x: Value) -> Value:
    return to.apply("eq", to.magnitude(x), math.inf)


@_function("finite", "isfinite")
def _is_finite(to: Translator, x: Value) -> Value:
    return to.apply("lt", to.magnitude(x), math.inf)


@_function("signbit")
def _sign_bit(to: Translator, x: Value) -> Value:
    return to.apply("lt", x.read_as(f"i{8 * x.type.width}"), 0)


@_function("saturate")
def saturate(to: Translator, x: Value) -> Value:
    return to.apply("minnum", to.apply("maxnum", x, 0), 1)


@_function("ilogb")
def _exponent(to: Translator, x: Value) -> Value:
    return to.apply("maxnum", to.apply("logb", x), -math.inf)  # NaN gives the least integer.


@_function("norm3d", "norm4d")
def _norm(to: Translator, *parts: Value) -> Value:
    wide = [to.convert(part, "f64") for part in parts]
    return functools.reduce(lambda a, b: to.apply("hypot", a, b), wide)


@_function("rhypot", "rnorm3d", "rnorm4d")
def _reciprocal_norm(to: Translator, *parts: Value) -> Value:
    return to.apply("div", 1, _norm(to, *parts))


@_function("jn")
def _bessel_j(to: Translator, order: Value, x: Value) -> Value:
    return to.apply("jn", to.convert(order, "f64"), x)


@_function("yn")
def _bessel_y(to: Translator, order: Value, x: Value) -> Value:
    return to.apply("yn", to.convert(order, "f64"), x)


@_function("byte_perm")
def _permute_bytes(to: Translator, low: Value, high: Value, selector: Value) -> Value:
    return to.apply("prmt", low, high, to.apply("and", selector, 0x7777))


@_function("mul24")
def _multiply_24_bits(to: Translator, *factors: Value) -> Value:
    return to.apply("mul", *(to.apply("shr", to.apply("shl", x, 8), 8) for x in factors))


@_function("umul24")
def _multiply_24_unsigned_bits(to: Translator, *factors: Value) -> Value:
    return to.apply("mul", *(to.apply("and", x, 0xFFFFFF) for x in factors))


@_function("sad")
def _add_distance(to: Translator, x: Value, y: Value, total: Value) -> Value:
    return to.apply("add", to.apply("sub", to.apply("max", x, y), to.apply("min", x, y)), total)


@_function("usad")
def _add_unsigned_distance(to: Translator, x: Value, y: Value, total: Value) -> Value:
    return to.apply("add", to.apply("sub", to.apply("umax", x, y), to.apply("umin", x, y)), total)


def _mean(to: Translator, x: Value, y: Value, *, element: str, rounds_up: bool) -> Value:
    total = to.apply("add", *(to.convert(each.read_as(element), "i64") for each in (x, y)))
    return to.apply("shr", to.apply("add", total, int(rounds_up)), 1)


_FUNCTIONS.update(
    hadd=functools.partial(_mean, element="i32", rounds_up=False),
    uhadd=functools.partial(_mean, element="u32", rounds_up=False),
    rhadd=functools.partial(_mean, element="i32", rounds_up=True),
    urhadd=functools.partial(_mean, element="u32", rounds_up=True),
)


@_function("hiloint2double")
def _from_words(to: Translator, high: Value, low: Value) -> Value:
    return to.repack(to.stack([low, high]), low.type.of("f64"))


@_function("double2loint")
def _low_word(to: Translator, x: Value) -> Value:
    return x.read_as("i64")


@_function("double2hiint")
def _high_word(to: Translator, x: Value) -> Value:
    return to.apply("ushr", x.read_as("i64"), 32)
