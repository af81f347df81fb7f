"""Read the machine code that NVIDIA's assembler made of a kernel."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from opstrata.emulator._ir.locations import SourceLine

_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);")
_LABEL = re.compile(r"(\.L_x_\d+):")
_TARGET = re.compile(r"`\((\.L_x_\d+)\)")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_REGISTER = re.compile(r"\bU?[RP](?:\d+|Z)\b")
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_WITHOUT_RESULT = ("STG", "STS", "STL", "STSM", "RED", "REDG", "LDGSTS", "BRA", "BAR", "EXIT")


@dataclass(frozen=True)
class Binary:
    """A kernel as the real compiler built it. `registers` and `stack_bytes` are each thread's."""

    listing: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    warps: int
    stages: int


class Instruction(NamedTuple):
    """One instruction of a warp.

    Attributes:
        opcode: Such as "LDG".
        modifiers: Such as "E" and "128".
        result: The first register that it writes, if any.
        sources: Those that it reads.
        operands: As they are printed.
        is_conditional: Whether it has a predicate.
        lines: Its source line, and those that it is inlined at. The assembler is often a line off.
    """

    opcode: str
    modifiers: tuple[str, ...]
    result: str | None
    sources: tuple[str, ...]
    operands: str
    is_conditional: bool
    lines: tuple[SourceLine, ...]

    @property
    def width(self) -> int:
        """Of an access: the bytes that each thread moves."""
        return next((_WIDTHS[each] for each in self.modifiers if each in _WIDTHS), 4)


@dataclass(frozen=True)
class Listing:
    """A kernel's main code. `branches` has the place to which each branch goes, by its own."""

    instructions: list[Instruction]
    branches: dict[int, int]


def parse_listing(text: str) -> Listing:
    """From the output of `nvdisasm -c -gi`."""
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    lines: tuple[SourceLine, ...] = ()
    pending: list[SourceLine] = []
    for row in text.splitlines():
        if found := _INSTRUCTION.match(row):
            if pending:
                lines, pending = tuple(pending), []
            instructions.append(_instruction(found[1], found[2], found[3], lines))
        elif found := _PLACE.match(row):
            pending.append(SourceLine(found[1], int(found[2])))
        elif found := _LABEL.match(row):
            labels[found[1]] = len(instructions)
    del instructions[_end_of_main_code(instructions) :]
    branches = {}
    for place, instruction in enumerate(instructions):
        if instruction.opcode == "BRA" and (target := _TARGET.search(instruction.operands)):
            if labels[target[1]] < len(instructions):
                branches[place] = labels[target[1]]
    return Listing(instructions, branches)


def _instruction(
    predicate: str | None, name: str, operands: str, lines: tuple[SourceLine, ...]
) -> Instruction:
    opcode, *modifiers = name.split(".")
    registers = _REGISTER.findall(operands)
    result = registers.pop(0) if registers and opcode not in _WITHOUT_RESULT else None
    registers += _REGISTER.findall(predicate or "")
    sources = tuple(each for each in registers if not each.endswith("Z"))
    return Instruction(opcode, tuple(modifiers), result, sources, operands, bool(predicate), lines)


def _end_of_main_code(instructions: list[Instruction]) -> int:
    """After it come subroutines for rare cases, and the loops in which a barrier is waited for."""
    exits = [place for place, each in enumerate(instructions) if each.opcode == "EXIT"]
    for place in range(max(exits, default=0), len(instructions)):
        if instructions[place].opcode in ("EXIT", "BRA") and not instructions[place].is_conditional:
            return place + 1
    return len(instructions)
