"""Take one statement apart, and hand it to the meaning of its instruction."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from opstrata.emulator._lowering.program import ROUNDINGS, Rounding, Value
from opstrata.emulator._lowering.rules.libdevice import saturate
from opstrata.emulator._lowering.rules.ptx.registers import ELEMENTS, PAIRS, Registers
from opstrata.emulator._lowering.translator import Translator

_AMD_AS_PTX = {"v_mul_f32": "mul.f32", "v_add_f32": "add.f32", "v_mov_b32": "mov.b32"}
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_GUARD = re.compile(r"@(!?\s*\S+) (.*)")
_CACHE_HINT = re.compile(r"L[12]::(?!cache_hint).*")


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

    def sources(self, most: int | None = None) -> list[Value]:
        """The operands after the destination, in the last of the types."""
        read = self.registers.read_typed
        return [self.flushed(read(operand, self.types[-1])) for operand in self.operands[1:][:most]]

    def flushed(self, value: Value) -> Value:
        """With `.ftz`, a subnormal float32 is a zero of the same sign."""
        return self.registers.to.flushed(value) if "ftz" in self.modifiers else value

    def finished(self, result: Value) -> Value:
        """After the modifiers that any instruction applies to a float result."""
        to = self.registers.to
        if "relu" in self.modifiers:
            result = to.apply("maximum", result, 0)
        if "sat" in self.modifiers and result.type.is_float:
            result = saturate(to, result)
        return self.flushed(result)


Meaning = Callable[[Translator, Statement], Value | None]
# For each instruction, what it does and the modifiers that this takes into account.
_MEANINGS: dict[str, tuple[Meaning, set[str]]] = {}
ROUNDS = "rn rz rm rp ftz"


def run_statement(registers: Registers, text: str) -> bool:
    """Lower one statement. False if the emulator does not know it, or one of its modifiers."""
    registers.guard = None
    if guarded := _GUARD.fullmatch(text):
        registers.guard, text = registers.predicate(guarded[1]), guarded[2]
    mnemonic, _, rest = text.partition(" ")
    name, *suffixes = _AMD_AS_PTX.get(mnemonic, mnemonic).split(".")
    types = [suffix for suffix in suffixes if suffix in ELEMENTS or suffix in PAIRS]
    modifiers = {each for each in suffixes if each not in types and not _CACHE_HINT.match(each)}
    if name not in _MEANINGS or not modifiers <= _MEANINGS[name][1] or "|" in rest:
        return False
    if "tf32" in types and name != "cvt":
        return False
    operands = [operand.strip() for operand in _OPERAND.findall(rest)]
    statement = Statement(registers, name, modifiers, types, operands)
    try:
        result = _MEANINGS[name][0](registers.to, statement)
    except (LookupError, ValueError):  # It has other types or operands than its meaning expects.
        return False
    if result is not None:
        registers.write_typed(operands[0], statement.finished(result))
    return True


def meaning(names: str, modifiers: str = "") -> Callable[[Meaning], Meaning]:
    """Register a function as what these instructions do, with any of these modifiers."""

    def register(function: Meaning) -> Meaning:
        _MEANINGS.update(dict.fromkeys(names.split(), (function, set(modifiers.split()))))
        return function

    return register
