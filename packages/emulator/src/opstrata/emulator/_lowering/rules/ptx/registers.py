"""The registers of a piece of inline assembly, and the operands that name them."""

import re

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._ir.types import POINTER, WIDTHS, Type
from opstrata.emulator._lowering.program import Value
from opstrata.emulator._lowering.translator import Translator

ELEMENTS = {
    **{f"{sign}{bits}": f"u{bits}" for sign in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{name: name for name in ("f16", "bf16", "f32", "f64")},
    "tf32": "f32",
    "pred": "u8",
}
# Types that hold two numbers, and the type of each.
PAIRS = {
    "f32x2": "f32",
    "f16x2": "f16",
    "bf16x2": "bf16",
    "e4m3x2": "f8E4M3FN",
    "e5m2x2": "f8E5M2",
    "e2m1x2": "f4E2M1FN",
}
_SPECIAL_REGISTERS = {"%smid": "multiprocessor_id", "%globaltimer": "clock", "%clock64": "clock"}
_OWN_THREAD = re.compile(r"%(n?tid|laneid|n?warpid|lanemask|n?ctaid|n?smid|clock|cluster|envreg)")


class Registers:
    """The registers of `threads` threads. They hold bits, which each instruction gives a type.

    `guard` says which threads run the current instruction, if it has a predicate.
    """

    def __init__(self, to: Translator, threads: int) -> None:
        self.to = to
        self.guard: Value | None = None
        self._shape = (threads,)
        self._held: dict[str, Value] = {}
        self._shadowed: list[dict[str, Value]] = [{}]  # For each open scope.

    def read(self, operand: str, element: str) -> Value:
        """A register, a constant or a `{low, high}` list."""
        to, type_ = self.to, Type(element, self._shape)
        if operand.startswith("{"):
            names = members(operand)
            parts = [self.read(name, f"u{8 * type_.width // len(names)}") for name in names]
            return to.repack(to.stack(parts), type_)
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,}", operand):
            own = type_.of("f32" if operand[1] in "fF" else "f64") if type_.is_float else type_
            return to.convert(to.bits(own, int(operand[2:], 16)), element)
        if (number := integer(operand)) is not None:
            return to.constant(type_, number)
        if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", operand):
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

    def predicate(self, operand: str) -> Value:
        """A register or a constant, which may follow a "!"."""
        value = self.read(operand.lstrip("! "), "u8")
        return self.to.apply("eq" if operand.startswith("!") else "ne", value, 0)

    def open_scope(self) -> None:
        self._shadowed.append({})

    def declare(self, names: str) -> None:
        """Such as "a, b<2>". Until the scope closes, they hide any others of those names."""
        for each in members(names):
            stem, _, count = each.rstrip(">").partition("<")
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                if name in self._held:
                    self._shadowed[-1][name] = self._held.pop(name)

    def close_scope(self) -> None:
        if len(self._shadowed) > 1:
            self._held.update(self._shadowed.pop())

    def write(self, operand: str, value: Value) -> None:
        if not operand.startswith("{"):
            self._hold(operand, value.reshaped(self._shape))
            return
        names = members(operand)
        parts = Type(f"u{8 * value.type.width // len(names)}", (*self._shape, len(names)))
        for name, part in zip(names, self.to.unstack(self.to.repack(value, parts)), strict=True):
            self._hold(name, part)

    def _hold(self, name: str, value: Value) -> None:
        if self.guard is not None:
            before = self.to.bits(value.type, 0)
            if name in self._held:  # It may be wider, and its other threads keep every bit.
                width = max(value.type.width, self._held[name].type.width)
                before = self.read(name, f"u{8 * width}")
                value = self.to.convert(value.read_as(f"u{8 * value.type.width}"), before.element)
            value = self.to.select(self.guard, value, before)
        self._held[name] = value

    def pointer(self, operand: str, offset: int = 0) -> Value:
        """The address in `[register]` or `[register + bytes]`, and `offset` bytes more."""
        to, (name, _, more) = self.to, operand.strip("[] ").partition("+")
        name, type_ = name.strip(), Type(POINTER, self._shape)
        pointer = self._held.get(name)
        if pointer is None or pointer.element != POINTER:
            pointer = to.compute("make_pointer", type_, self.read(name, "u64"))
        offset += int(more or "0", 0)
        if not offset:
            return pointer
        offsets = to.bits(type_.of("i64"), offset)
        return to.compute("add_to_pointer.i64", pointer.type, pointer, offsets, options=[0])

    def read_typed(self, operand: str, ptx_type: str) -> Value:
        """With a last axis of two for a type that is a pair."""
        if ptx_type == "pred":
            return self.predicate(operand).read_as("u8")
        if ptx_type not in PAIRS:
            return self.read(operand, ELEMENTS[ptx_type])
        to, element = self.to, PAIRS[ptx_type]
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


def integer(operand: str) -> int | None:
    """A literal in base 16, 2, 8 or 10, or None for any other operand."""
    if not re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", operand):
        return None
    is_octal = re.fullmatch(r"-?0\d+U?", operand)
    return int(operand.removesuffix("U"), 8 if is_octal else 0)


def members(operand: str) -> list[str]:
    """The names in `{a, b}`, or the one name."""
    return [name.strip() for name in operand.strip("{}").split(",")]
