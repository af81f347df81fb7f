"""Loads, stores, and what orders them."""

from opstrata.emulator._ir.types import WIDTHS
from opstrata.emulator._lowering.program import Order
from opstrata.emulator._lowering.rules import memory
from opstrata.emulator._lowering.rules.ptx.registers import ELEMENTS, Registers, members
from opstrata.emulator._lowering.rules.ptx.statements import Statement, meaning
from opstrata.emulator._lowering.translator import Translator

_MODIFIERS = "global ca cg cs cv lu wb wt nc weak volatile relaxed gpu sys v2 v4 v8"


@meaning("ld", f"{_MODIFIERS} acquire")
def _load(to: Translator, statement: Statement) -> None:
    polls = Order.WEAK if statement.modifiers & {"volatile", "relaxed"} else Order.NONE
    if "acquire" in statement.modifiers:
        polls = Order.STRONG
    registers, (targets, address) = statement.registers, statement.operands
    element = ELEMENTS[statement.types[0]]
    _require_aligned(registers, address, len(members(targets)) * WIDTHS[element])
    for number, target in enumerate(members(targets)):
        pointers = registers.pointer(address, number * WIDTHS[element])
        type_ = pointers.type.of(element)
        value = memory.load(to, type_, pointers, registers.guard, to.bits(type_, 0), polls)
        registers.write(target, to.convert(value, "i64") if element.startswith("i") else value)


@meaning("st", f"{_MODIFIERS} release")
def _store(to: Translator, statement: Statement) -> None:
    releases = Order.STRONG if "release" in statement.modifiers else Order.WEAK
    registers, (address, sources) = statement.registers, statement.operands
    element = ELEMENTS[statement.types[0]]
    _require_aligned(registers, address, len(members(sources)) * WIDTHS[element])
    for number, source in enumerate(members(sources)):
        pointers = registers.pointer(address, number * WIDTHS[element])
        memory.store(to, pointers, registers.read(source, element), registers.guard, releases)


def _require_aligned(registers: Registers, address: str, size: int) -> None:
    to, pointers = registers.to, registers.pointer(address)
    numbers = to.compute("address_of", pointers.type.of("i64"), pointers)
    is_sound = to.apply("eq", to.apply("and", numbers, size - 1), 0)
    if registers.guard is not None:
        is_sound = to.apply("or", is_sound, to.apply("xor", registers.guard, 1))
    to.execute("aligned_in_assembly", None, is_sound)


@meaning("bar barrier", "sync cta aligned")
def _barrier(to: Translator, statement: Statement) -> None:
    to.execute("barrier")


@meaning("fence membar", "acq_rel sc gpu sys gl")
def _fence(to: Translator, statement: Statement) -> None:
    to.program.has_fence = True


@meaning("griddepcontrol", "wait launch_dependents")
def _grid_dependency(to: Translator, statement: Statement) -> None:
    to.execute("grid_wait" if "wait" in statement.modifiers else "grid_launch_dependents")


@meaning("nanosleep s_waitcnt s_nop s_sleep")
def _wait(to: Translator, statement: Statement) -> None:
    """A program's accesses finish in order here, so there is never anything to wait for."""


@meaning("prefetch", "global L1 L2")
def _prefetch(to: Translator, statement: Statement) -> None:
    """It changes nothing, and never faults."""
