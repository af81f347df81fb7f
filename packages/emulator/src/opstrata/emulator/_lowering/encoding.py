"""Give each register a place in a program's frame, and write the instructions as integers."""

from collections import defaultdict
from collections.abc import Callable

from opstrata.emulator._lowering.program import Instruction, Label, Program, Register

_MOST_INPUTS = 4
_NO_REGISTER = (-1, 0, 0, 0)
_CACHE_LINE = 64


def encode(program: Program, opcode_of: Callable[[str], int]) -> list[int]:
    """The list that `create_kernel` in exports.cpp reads."""
    instructions = program.instructions
    places = {instruction: index for index, instruction in enumerate(instructions)}

    def number(option: int | Label) -> int:
        if isinstance(option, Label):
            assert option.before is not None
            return places[option.before]
        return int(option)

    options = [[number(option) for option in each.all_options()] for each in instructions]
    jumps = [
        (index, number(option))
        for index, instruction in enumerate(instructions)
        for option in instruction.all_options()
        if isinstance(option, Label)
    ]
    offsets, frame_bytes = _allocate(instructions, len(program.prologue), jumps)
    fields = {
        register: (offset, index, register.lanes, register.width)
        for index, (register, offset) in enumerate(offsets.items())
    }
    encoded = [len(program.prologue), frame_bytes, len(offsets), len(program.loops)]
    for instruction, own in zip(instructions, options, strict=True):
        encoded += [opcode_of(instruction.opcode), instruction.rounding]
        absent = [None] * (_MOST_INPUTS - len(instruction.inputs))
        for register in (instruction.out, *instruction.inputs, *absent):
            encoded += _NO_REGISTER if register is None else fields[register]
        encoded += [len(own), *own]
    return encoded


def _allocate(
    instructions: list[Instruction], body: int, jumps: list[tuple[int, int]]
) -> tuple[dict[Register, int], int]:
    """Registers that are never alive together share a place, which keeps the frame in the cache."""
    starting, ending = defaultdict(list), defaultdict(list)
    for register, (first, last) in _lifetimes(instructions, body, jumps).items():
        starting[first].append(register)
        ending[last].append(register)
    offsets: dict[Register, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    frame_bytes = 0
    for index in range(len(instructions)):
        for register in starting[index]:
            if free[_size(register)]:
                offsets[register] = free[_size(register)].pop()
            else:
                offsets[register] = frame_bytes
                frame_bytes += _size(register)
        for register in ending[index]:
            free[_size(register)].append(offsets[register])
    return offsets, frame_bytes


def _lifetimes(
    instructions: list[Instruction], body: int, jumps: list[tuple[int, int]]
) -> dict[Register, tuple[int, int]]:
    """The first and the last instruction at which each register holds something."""
    lifetimes: dict[Register, tuple[int, int]] = {}
    for index, instruction in enumerate(instructions):
        for register in (instruction.out, *instruction.inputs):
            if register is not None:
                lifetimes[register] = lifetimes.get(register, (index, index))[0], index
    # What is made before a loop and used in it lives to its end. The body is a loop too.
    loops = [(target, source) for source, target in jumps if target <= source]
    for start, end in sorted([*loops, (body, len(instructions))], key=lambda loop: loop[1]):
        for register, (first, last) in lifetimes.items():
            if first < start <= last < end:
                lifetimes[register] = first, end
    return lifetimes


def _size(register: Register) -> int:
    return -(-register.lanes * register.width // _CACHE_LINE) * _CACHE_LINE
