"""Cut a kernel down to what decides its addresses and its branches, and make that count itself.

Such a survey runs many times faster than the kernel. It moves no data, except for what steers it:
a page table, a length, a lock.
"""

import itertools
from dataclasses import dataclass, replace

from opstrata.emulator._lowering.dataflow import Use, feeding
from opstrata.emulator._lowering.program import Effect, Instruction, Label, Program

_CONTROL = ("branch_unless", "jump", "enter_loop", "repeat", "finish")


@dataclass(frozen=True)
class BasicBlock:
    """Instructions that always run together. `loop` is the innermost around them, if any."""

    instructions: list[Instruction]
    loop: int | None

    @property
    def lanes(self) -> int:
        """Roughly the machine's work on one run of it."""
        return sum(map(_lanes, self.instructions))


@dataclass(frozen=True)
class LoopShape:
    """The loop around a loop, if any, and the numbers of the blocks that enter and repeat it."""

    parent: int | None
    entry: int
    end: int


@dataclass(frozen=True)
class Survey:
    """A kernel's survey. The machine gives its counts in the order of `blocks` and `accesses`.

    Attributes:
        program: What the machine runs.
        blocks: The whole kernel.
        loops: By their numbers.
        accesses: The kernel's loads, stores and atomics.
        steering: The numbers of the arguments whose memory decides an address or a branch.
    """

    program: Program
    blocks: list[BasicBlock]
    loops: dict[int, LoopShape]
    accesses: list[Instruction]
    steering: frozenset[int]


def survey_of(program: Program, uses: dict[int, Use], notes_accesses: bool) -> Survey:
    """Without `notes_accesses` it follows only the branches, which is quicker still."""
    blocks, loops = _basic_blocks(program)
    accesses = [each for each in program.body if each.effect is not None]
    notes = {
        access: Instruction("note_access", None, access.inputs[:2], access.operation)
        for access in accesses
    }
    controls = [each for each in program.body if each.opcode in _CONTROL]
    ends = [*controls, *notes.values()] if notes_accesses else controls
    kept, steering = _needed(program, uses, ends)
    for number, (access, note) in enumerate(notes.items()):
        writes = access.effect != Effect.LOAD
        note.options = [number, access.width, writes, writes and access in kept]

    starts = {block.instructions[0]: Label() for block in blocks}
    body: list[Instruction] = []
    for number, block in enumerate(blocks):
        first = block.instructions[0]
        body.append(Instruction("note_block", None, [], first.operation, [number, block.lanes]))
        starts[first].before = body[-1]
        for instruction in block.instructions:
            # A write that is carried out is always noted, so that it can be undone.
            if instruction in notes and (notes_accesses or instruction in kept):
                body.append(notes[instruction])
            if instruction in kept:
                body.append(_retargeted(instruction, starts))
    prologue = [each for each in program.prologue if each in kept]
    return Survey(Program(prologue, body, program.loops), blocks, loops, accesses, steering)


def _needed(
    program: Program, uses: dict[int, Use], ends: list[Instruction]
) -> tuple[set[Instruction], frozenset[int]]:
    """What `ends` depend on, through registers and through memory, and whose memory that is."""
    steering: frozenset[int] = frozenset()
    while True:
        writes = [
            access
            for argument in steering
            for access in uses[argument].instructions
            if access.effect != Effect.LOAD
        ]
        kept = feeding(program.instructions, [*ends, *writes])
        found = frozenset(number for number, use in uses.items() if use.instructions & kept)
        if found == steering:
            return kept, steering
        steering = found


def _basic_blocks(program: Program) -> tuple[list[BasicBlock], dict[int, LoopShape]]:
    firsts = {program.body[0]}
    for instruction, following in itertools.pairwise(program.body):
        if instruction.opcode in _CONTROL:
            firsts.add(following)
        labels = (each for each in instruction.all_options() if isinstance(each, Label))
        firsts.update(label.before for label in labels if label.before is not None)

    blocks: list[BasicBlock] = []
    loops: dict[int, LoopShape] = {}
    entered: list[tuple[int, int]] = []  # Each open loop's number, and the block that enters it.
    for instruction in program.body:
        if instruction in firsts:
            blocks.append(BasicBlock([], entered[-1][0] if entered else None))
        blocks[-1].instructions.append(instruction)
        if instruction.opcode == "enter_loop":
            (number,) = instruction.options
            assert isinstance(number, int)
            entered.append((number, len(blocks) - 1))
        elif instruction.opcode == "repeat":
            number, entry = entered.pop()
            loops[number] = LoopShape(blocks[entry].loop, entry, len(blocks) - 1)
    return blocks, loops


def _retargeted(instruction: Instruction, starts: dict[Instruction, Label]) -> Instruction:
    """A jump goes to its block's count."""

    def moved(label: Label) -> Label:
        assert label.before is not None
        return starts[label.before]

    if instruction.loop is not None:
        loop = replace(instruction.loop, start=moved(instruction.loop.start))
        return replace(instruction, loop=loop)
    options = [moved(each) if isinstance(each, Label) else each for each in instruction.options]
    return replace(instruction, options=options)


def _lanes(instruction: Instruction) -> int:
    """As `read_instruction` in exports.cpp counts them."""
    registers = (instruction.out, *instruction.registers[:1])
    return 32 + max((each.lanes for each in registers if each is not None), default=0)
