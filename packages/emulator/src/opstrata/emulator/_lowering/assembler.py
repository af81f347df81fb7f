"""Emit single instructions, branches and loops."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from opstrata.emulator._ir.parser import Operation
from opstrata.emulator._ir.types import Type
from opstrata.emulator._lowering.program import (
    Instruction,
    Label,
    Loop,
    LoopOptions,
    Program,
    Register,
    Rounding,
    Value,
)


class Assembler:
    """Appends to a `Program`. Instructions are credited to the IR operation in `operation`."""

    def __init__(self, operation: Operation) -> None:
        self.program = Program()
        self.operation = operation
        self._constants: dict[tuple[int, int, int], Register] = {}
        self._waiting_labels: list[Label] = []
        self._loop_count = 0

    def variable(self, type_: Type) -> Value:
        """A register that instructions may write more than once."""
        return Value(Register(type_.lanes, type_.width), type_)

    def compute(
        self,
        opcode: str,
        type_: Type,
        *inputs: Value,
        options: Sequence[int] = (),
        rounding: Rounding = Rounding.NEAREST_EVEN,
    ) -> Value:
        """The result of an instruction that depends on its inputs alone.

        If those are invariant it goes into the prologue, and is not run for each program.
        """
        is_invariant = all(value.register.is_invariant for value in inputs)
        out = Register(type_.lanes, type_.width, is_invariant)
        registers: list[Register | None] = [value.register for value in inputs]
        instruction = Instruction(opcode, out, registers, self.operation, options, rounding, True)
        if is_invariant:
            self.program.prologue.append(instruction)
        else:
            self._append(instruction)
        return Value(out, type_)

    def execute(
        self, opcode: str, out: Value | None = None, *inputs: Value | None, **fields: Any
    ) -> Instruction:
        """An instruction that runs where it stands. `fields` are the Instruction's."""
        registers = [None if value is None else value.register for value in inputs]
        target = None if out is None else out.register
        return self._append(Instruction(opcode, target, registers, self.operation, **fields))

    def observe(self, opcode: str, type_: Type, *options: int) -> Value:
        """The result of an instruction with no inputs that differs between programs or in time."""
        result = self.variable(type_)
        self.execute(opcode, result, options=options)
        return result

    def bits(self, type_: Type, pattern: int) -> Value:
        """A constant with this bit pattern in every lane."""
        (signed,) = struct.unpack("q", struct.pack("Q", pattern % 2**64))
        key = signed, type_.lanes, type_.width
        if key not in self._constants:
            self._constants[key] = self.compute("constant", type_, options=[signed]).register
        return Value(self._constants[key], type_)

    def assign(self, variables: Sequence[Value], values: Sequence[Value]) -> list[Instruction]:
        """Give each variable its value, all at once, as `a, b = b, a` does."""
        pairs = [
            (variable, value)
            for variable, value in zip(variables, values, strict=True)
            if variable.register is not value.register
        ]
        overwritten = {variable.register for variable, _ in pairs}
        saved = [
            self.compute("move", value.type, value) if value.register in overwritten else value
            for _, value in pairs
        ]
        return [
            self.execute("move", variable, value)
            for (variable, _), value in zip(pairs, saved, strict=True)
        ]

    def place(self, label: Label) -> None:
        """The label stands before the next instruction of the body."""
        self._waiting_labels.append(label)

    def jump(self, label: Label) -> None:
        self.execute("jump", options=[label])

    def branch_unless(self, condition: Value, label: Label, *, until: Label | None) -> None:
        """`until` is where both ways meet again, if it no longer matters there which was taken."""
        self.execute("branch_unless", None, condition, options=[label], decides_until=until)

    def loop(
        self,
        initial: Sequence[Value],
        test: Callable[[list[Value]], Value],
        step: Callable[[list[Value]], Sequence[Value]],
        *,
        is_counted: bool,
    ) -> list[Value]:
        """`while test(state): state = step(state)`, from `initial`. Returns the state."""
        operation, number = self.operation, self._loop_count
        self._loop_count += 1
        state = [self.variable(value.type) for value in initial]
        self.assign(state, initial)
        first = self.execute("enter_loop", options=[number])
        start, end = Label(), Label()
        self.place(start)
        condition = test(state)
        self.operation = operation
        # That a `while` loop has ended tells the rest of the program that its wait is over.
        self.branch_unless(condition, end, until=end if is_counted else None)
        following = step(state)
        self.operation = operation
        carries = self.assign(state, following)
        repeat = self.execute("repeat", loop=LoopOptions(start, number, is_counted))
        self.place(end)
        self.program.loops.append(Loop(first, repeat, carries))
        return state

    def _append(self, instruction: Instruction) -> Instruction:
        for label in self._waiting_labels:
            label.before = instruction
            instruction.is_pure = False  # So that it stays, even if its result is never used.
        self._waiting_labels.clear()
        self.program.body.append(instruction)
        return instruction
