"""What single instructions of PTX do, and the few of AMD's that kernels inline.

Approximate instructions, such as `ex2.approx`, give the nearest result.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.types import POINTER, WIDTHS, Type, is_float
from opstrata.emulator._lowering.program import ROUNDINGS, Order, Rounding, Value
from opstrata.emulator._lowering.rules import memory
from opstrata.emulator._lowering.rules.libdevice import TO_WHOLE, convert_rounding, saturate
from opstrata.emulator._lowering.translator import Translator

_ELEMENTS = {
    **{f"{sign}{bits}": f"u{bits}" for sign in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{name: name for name in ("f16", "bf16", "f32", "f64")},
    "pred": "u8",
}
# Types that hold two numbers, and the type of each.
_PAIRS = {
    "f16x2": "f16",
    "bf16x2": "bf16",
    "e4m3x2": "f8E4M3FN",
    "e5m2x2": "f8E5M2",
    "e2m1x2": "f4E2M1FN",
}
_AMD_AS_PTX = {"v_mul_f32": "mul.f32", "v_add_f32": "add.f32", "v_mov_b32": "mov.b32"}
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_SPECIAL_REGISTERS = {"%smid": "multiprocessor_id", "%globaltimer": "clock", "%clock64": "clock"}
_OWN_THREAD = re.compile(r"%(n?tid|laneid|n?warpid|lanemask|n?ctaid|n?smid|clock|cluster|envreg)")


class Registers:
    """The registers of `threads` threads. They hold bits, which each instruction gives a type."""

    def __init__(self, to: Translator, threads: int) -> None:
        self.to = to
        self._shape = (threads,)
        self._held: dict[str, Value] = {}

    def read(self, operand: str, element: str) -> Value:
        """A register, a constant or a `{low, high}` list."""
        to, type_ = self.to, Type(element, self._shape)
        if operand.startswith("{"):
            names = _members(operand)
            parts = [self.read(name, f"u{8 * type_.width // len(names)}") for name in names]
            return to.repack(to.stack(parts), type_)
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,}", operand):
            return to.bits(type_, int(operand[2:], 16))
        if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|\d+)U?", operand):
            return to.constant(type_, int(operand.removesuffix("U"), 0))
        if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", operand):
            return to.constant(type_, float(operand))
        if operand in _SPECIAL_REGISTERS:
            return to.observe(_SPECIAL_REGISTERS[operand], type_)
        if operand not in self._held:
            if _OWN_THREAD.match(operand) or not operand.startswith("$"):
                raise Unsupported(f"the emulator cannot run inline assembly that reads {operand}")
            return to.bits(type_, 0)  # An output that is there only because Triton wants one.
        held = self._held[operand]
        if held.element == POINTER:
            held = to.compute("address_of", held.type.of("u64"), held)
        bits = held.read_as(f"u{8 * held.type.width}")
        return to.convert(bits, f"u{8 * type_.width}").read_as(element)

    def write(self, operand: str, value: Value) -> None:
        if not operand.startswith("{"):
            self._held[operand] = value.reshaped(self._shape)
            return
        names = _members(operand)
        parts = Type(f"u{8 * value.type.width // len(names)}", (*self._shape, len(names)))
        for name, part in zip(names, self.to.unstack(self.to.repack(value, parts)), strict=True):
            self._held[name] = part

    def pointer(self, operand: str) -> Value:
        """The address in `[register]`."""
        name, type_ = operand.strip("[] "), Type(POINTER, self._shape)
        if name in self._held and self._held[name].element == POINTER:
            return self._held[name]
        return self.to.compute("make_pointer", type_, self.read(name, "u64"))

    def read_typed(self, operand: str, ptx_type: str) -> Value:
        """With a last axis of two for a type that is a pair."""
        if ptx_type not in _PAIRS:
            return self.read(operand, _ELEMENTS[ptx_type])
        to, element = self.to, _PAIRS[ptx_type]
        if element == "f4E2M1FN":
            byte = self.read(operand, "u8")
            return to.stack([to.apply("and", byte, 15), to.apply("ushr", byte, 4)]).read_as(element)
        word = self.read(operand, f"u{16 * WIDTHS[element]}")
        return to.repack(word, Type(element, (*self._shape, 2)))

    def write_typed(self, operand: str, value: Value) -> None:
        to = self.to
        if value.element == "f4E2M1FN":
            low, high = to.unstack(value.read_as("u8"))
            value = to.apply("or", low, to.apply("shl", high, 4))
        elif value.shape != self._shape:
            value = to.repack(value, Type(f"u{16 * value.type.width}", self._shape))
        self.write(operand, value)


def _members(operand: str) -> list[str]:
    return [name.strip() for name in operand.strip("{}").split(",")]


@dataclass(frozen=True)
class Statement:
    """`cvt.rn.f16.f32 $0, $1` has the name "cvt", the modifier "rn", two types and two operands."""

    registers: Registers
    name: str
    modifiers: set[str]
    types: list[str]
    operands: list[str]

    @property
    def rounding(self) -> Rounding:
        modes = [ROUNDINGS[each[:2]] for each in self.modifiers if each[:2] in ROUNDINGS]
        return modes[0] if modes else Rounding.NEAREST_EVEN

    def sources(self) -> list[Value]:
        """The operands after the destination, in the last of the types."""
        read = self.registers.read_typed
        return [self.flushed(read(operand, self.types[-1])) for operand in self.operands[1:]]

    def flushed(self, value: Value) -> Value:
        """With `.ftz`, a subnormal float32 is a zero of the same sign."""
        if "ftz" not in self.modifiers or value.element != "f32":
            return value
        to = self.registers.to
        zero = to.apply("and", value.read_as("u32"), 1 << 31).read_as("f32")
        return to.select(to.apply("lt", to.magnitude(value), 2.0**-126), zero, value)


Meaning = Callable[[Translator, Statement], Value | None]
# For each instruction, what it does and the modifiers that this takes into account.
_MEANINGS: dict[str, tuple[Meaning, set[str]]] = {}
_ROUNDS = "rn rz rm rp ftz"


def run_statement(registers: Registers, text: str) -> bool:
    """Lower one statement. False if the emulator does not know it, or one of its modifiers."""
    mnemonic, _, rest = text.partition(" ")
    name, *suffixes = _AMD_AS_PTX.get(mnemonic, mnemonic).split(".")
    types = [suffix for suffix in suffixes if suffix in _ELEMENTS or suffix in _PAIRS]
    modifiers = set(suffixes) - set(types)
    if name not in _MEANINGS or not modifiers <= _MEANINGS[name][1] or "|" in rest:
        return False
    operands = [operand.strip() for operand in _OPERAND.findall(rest)]
    statement = Statement(registers, name, modifiers, types, operands)
    try:
        result = _MEANINGS[name][0](registers.to, statement)
    except (LookupError, ValueError):  # It has other types or operands than its meaning expects.
        return False
    if result is not None:
        registers.write_typed(operands[0], statement.flushed(result))
    return True


def _meaning(names: str, modifiers: str = "") -> Callable[[Meaning], Meaning]:
    def register(function: Meaning) -> Meaning:
        _MEANINGS.update(dict.fromkeys(names.split(), (function, set(modifiers.split()))))
        return function

    return register


@_meaning("mov")
def _move(to: Translator, statement: Statement) -> Value:
    return statement.sources()[0]


@_meaning("add sub and or xor fma sqrt rsqrt sin cos tanh prmt", f"{_ROUNDS} approx")
def _same_name(to: Translator, statement: Statement) -> Value:
    return to.apply(statement.name, *statement.sources(), rounding=statement.rounding)


@_meaning("ex2 lg2", "approx ftz")
def _base_two(to: Translator, statement: Statement) -> Value:
    return to.apply("exp2" if statement.name == "ex2" else "log2", *statement.sources())


@_meaning("rcp", f"{_ROUNDS} approx")
def _reciprocal(to: Translator, statement: Statement) -> Value:
    return to.apply("div", 1, *statement.sources(), rounding=statement.rounding)


@_meaning("div rem min max", f"{_ROUNDS} approx full NaN")
def _signed_or_not(to: Translator, statement: Statement) -> Value:
    sources, name = statement.sources(), statement.name
    if sources[0].element.startswith("u"):
        name = "u" + name
    elif sources[0].type.is_float and name in ("min", "max"):
        name += "imum" if "NaN" in statement.modifiers else "num"
    return to.apply(name, *sources, rounding=statement.rounding)


@_meaning("mul mad", f"{_ROUNDS} lo hi")
def _multiply(to: Translator, statement: Statement) -> Value:
    a, b, *addend = statement.sources()
    if a.type.is_float:
        return to.apply("fma" if addend else "mul", a, b, *addend, rounding=statement.rounding)
    high_half = "umulhi" if a.element.startswith("u") else "mulhi"
    product = to.apply(high_half if "hi" in statement.modifiers else "mul", a, b)
    return to.apply("add", product, *addend) if addend else product


@_meaning("abs neg not", "ftz")
def _change_sign(to: Translator, statement: Statement) -> Value:
    (value,) = statement.sources()
    if statement.name == "abs":
        return to.magnitude(value)
    if statement.name == "not":
        return to.apply("xor", value, 1 if statement.types == ["pred"] else -1)
    return to.negate(value) if value.type.is_float else to.apply("sub", 0, value)


@_meaning("popc clz brev")
def _count_bits(to: Translator, statement: Statement) -> Value:
    return to.apply(statement.name, *statement.sources())


@_meaning("shl shr")
def _shift(to: Translator, statement: Statement) -> Value:
    value, amount = statement.sources()
    is_logical = statement.name == "shr" and value.element.startswith("u")
    return to.apply("ushr" if is_logical else statement.name, value, amount)


@_meaning("shf", "l r wrap clamp")
def _funnel_shift(to: Translator, statement: Statement) -> Value:
    low, high, amount = statement.sources()
    wraps = "wrap" in statement.modifiers
    amount = to.apply("and", amount, 31) if wraps else to.apply("umin", amount, 32)
    if "l" in statement.modifiers:
        amount = to.apply("sub", 32, amount)
    both = to.repack(to.stack([low, high]), low.type.of("u64"))
    return to.convert(to.apply("ushr", both, to.convert(amount, "u64")), "u32")


@_meaning("lop3")
def _look_up_bits(to: Translator, statement: Statement) -> Value:
    """Bit n of the table is the result for the bits of a, b and c that spell n."""
    inputs, table = statement.sources()[:3], int(statement.operands[4], 0)
    result = to.bits(inputs[0].type, 0)
    for row in range(8):
        if table >> row & 1:
            term = to.bits(result.type, -1)
            for value, weight in zip(inputs, (4, 2, 1), strict=True):
                term = to.apply("and", term, value if row & weight else to.apply("xor", value, -1))
            result = to.apply("or", result, term)
    return result


@_meaning("v_and_or_b32")
def _and_or(to: Translator, statement: Statement) -> Value:
    a, b, c = (statement.registers.read(operand, "u32") for operand in statement.operands[1:])
    return to.apply("or", to.apply("and", a, b), c)


@_meaning("setp", "eq ne lt le gt ge ftz")
def _compare(to: Translator, statement: Statement) -> Value:
    (predicate,), (a, b) = statement.modifiers - {"ftz"}, statement.sources()
    if predicate in ("gt", "ge"):
        predicate, a, b = "l" + predicate[1], b, a
    if predicate == "ne" and a.type.is_float:
        return to.apply("or", to.apply("lt", a, b), to.apply("lt", b, a))
    is_unsigned = a.element.startswith("u") and predicate in ("lt", "le")
    return to.apply("u" + predicate if is_unsigned else predicate, a, b)


@_meaning("selp")
def _select(to: Translator, statement: Statement) -> Value:
    if_true, if_false, _ = statement.sources()
    return to.select(statement.registers.read(statement.operands[3], "u8"), if_true, if_false)


@_meaning("cvt", f"{_ROUNDS} rni rzi rmi rpi rs sat satfinite")
def _convert(to: Translator, statement: Statement) -> Value:
    target, sources = statement.types[0], statement.sources()
    element = _PAIRS.get(target) or _ELEMENTS[target]
    # Two numbers make a pair with the first on top.
    value = to.stack([sources[1], sources[0]]) if len(sources) > 1 else sources[0]
    if "rs" in statement.modifiers:
        return _round_at_random(to, value, sources[2], element)
    if "sat" in statement.modifiers and not value.type.is_float:
        raise Unsupported("the emulator cannot run cvt.sat between integers")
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
    result = to.convert(value, element, statement.rounding)
    return saturate(to, result) if "sat" in statement.modifiers else result


def _round_at_random(to: Translator, pair: Value, random_bits: Value, element: str) -> Value:
    """Add noise to the bits that will be dropped, and drop them. Each number has 16 random bits."""
    if element not in ("f16", "bf16"):
        raise Unsupported(f"the emulator cannot round to {element} at random")
    noise = to.convert(to.repack(random_bits, pair.type.of("u16")), "u32")
    noise = to.apply("and", noise, 0x1FFF if element == "f16" else 0xFFFF)
    noisy = to.apply("add", pair.read_as("u32"), noise).read_as("f32")
    is_finite = to.apply("lt", to.magnitude(pair), float("inf"))
    return to.convert(to.select(is_finite, noisy, pair), element, Rounding.TOWARD_ZERO)


_CACHING = "global ca cg cs cv lu wb wt nc weak"


@_meaning("ld", f"{_CACHING} volatile relaxed acquire gpu sys")
def _load(to: Translator, statement: Statement) -> Value:
    polls = Order.WEAK if statement.modifiers & {"volatile", "relaxed"} else Order.NONE
    if "acquire" in statement.modifiers:
        polls = Order.STRONG
    pointers, element = statement.registers.pointer(statement.operands[1]), statement.types[0]
    value = memory.load(to, pointers.type.of(_ELEMENTS[element]), pointers, polls=polls)
    return to.convert(value, "i64") if element.startswith("s") else value


@_meaning("st", _CACHING)
def _store(to: Translator, statement: Statement) -> None:
    memory.store(to, statement.registers.pointer(statement.operands[0]), *statement.sources())


@_meaning("bar barrier", "sync cta aligned")
def _barrier(to: Translator, statement: Statement) -> None:
    to.execute("barrier")


@_meaning("fence membar", "acq_rel sc gpu sys gl")
def _fence(to: Translator, statement: Statement) -> None:
    to.program.has_fence = True


@_meaning("griddepcontrol", "wait launch_dependents")
def _grid_dependency(to: Translator, statement: Statement) -> None:
    to.execute("grid_wait" if "wait" in statement.modifiers else "grid_launch_dependents")


@_meaning("nanosleep s_waitcnt s_nop s_sleep")
def _wait(to: Translator, statement: Statement) -> None:
    """A program's accesses finish in order here, so there is never anything to wait for."""
