"""Work out, from the instructions alone, what the checks need to know of a kernel.

- Which arguments it may write. Accesses to the others need no race check.
- Which accesses depend on a signal: the result of an atomic or a volatile load. Only those can rely
  on the order that a signal gives, so an atomic that nothing waits for excuses no race.
- Which values decide when a loop ends. If an iteration changes none of them, it never will.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opstrata.emulator._lowering.program import Effect, Instruction, Loop, Order, Program, Register

# Stands for an argument's number where a pointer was made from an integer.
ANYWHERE = -1


@dataclass
class Use:
    """How a kernel may use the memory behind one pointer."""

    unit: int = 8  # Its narrowest access, in bytes.
    instructions: frozenset[Instruction] = frozenset()
    is_written: bool = False
    holds_signals: bool = False

    def merged(self, other: "Use") -> "Use":
        return Use(
            min(self.unit, other.unit),
            self.instructions | other.instructions,
            self.is_written or other.is_written,
            self.holds_signals or other.holds_signals,
        )


def analyse(program: Program) -> dict[int, Use]:
    """Complete the options of the program's accesses and loops, and give each argument's use."""
    _remove_unused(program)
    places = {instruction: index for index, instruction in enumerate(program.body)}
    _find_signals(program, places)
    _find_scalars_read_by_all(program)
    for loop in program.loops:
        _find_what_ends(loop, program.body[places[loop.first] : places[loop.repeat]])
    uses: dict[int, Use] = defaultdict(Use)
    origins = _pointer_origins(program)
    for access in _accesses(program):
        assert access.access is not None
        writes, signals = access.effect != Effect.LOAD, bool(access.access.acquires)
        for argument in origins[access.registers[0]]:
            use = Use(access.width, frozenset([access]), writes, signals)
            uses[argument] = uses[argument].merged(use)
    return dict(uses)


def _accesses(program: Program) -> Iterator[Instruction]:
    return (instruction for instruction in program.body if instruction.effect is not None)


def _remove_unused(program: Program) -> None:
    needed: set[Register] = set()
    for instructions in (program.body, program.prologue):
        kept = []
        for instruction in reversed(instructions):
            if not instruction.is_pure or instruction.out in needed:
                needed.update(instruction.registers)
                kept.append(instruction)
        instructions[:] = reversed(kept)


def _pointer_origins(program: Program) -> dict[Register, frozenset[int]]:
    """For each register, the arguments that a pointer in it may have come from."""
    origins: dict[Register, frozenset[int]] = defaultdict(frozenset)
    carriers = []
    for instruction in program.instructions:
        out = instruction.out
        if out is None or out.width != 8 or instruction.effect is not None:
            continue
        if instruction.opcode == "argument":
            number = instruction.options[0]
            assert isinstance(number, int)
            origins[out] = frozenset([number])
        elif instruction.opcode == "make_pointer":
            origins[out] = frozenset([ANYWHERE])
        elif instruction.opcode.startswith("add_to_pointer"):
            carriers.append((out, instruction.registers[:1]))
        else:
            carriers.append((out, instruction.registers))
    is_settled = False
    while not is_settled:
        is_settled = True
        for out, inputs in carriers:
            found = origins[out].union(*(origins[register] for register in inputs))
            if found != origins[out]:
                origins[out], is_settled = found, False
    return origins


def _find_signals(program: Program, places: dict[Instruction, int]) -> None:
    """Set `follows_signal`, and clear `acquires` where no access depends on the result."""
    signals = [each for each in _accesses(program) if each.access and each.access.acquires]
    for signal in signals:
        assert signal.access is not None
        followers = _followers(program, signal, places)
        if not followers:
            signal.access.acquires = Order.NONE
        for follower in followers:
            assert follower.access is not None
            follower.access.follows_signal = True
    if program.has_fence:  # Where it stands is not checked.
        for access in _accesses(program):
            assert access.access is not None
            access.access.releases = Order.STRONG
            if access.access.acquires:
                access.access.acquires = Order.STRONG


def _followers(
    program: Program, signal: Instruction, places: dict[Instruction, int]
) -> set[Instruction]:
    """The accesses whose address, mask or running at all depends on the signal's result."""
    if not any(signal.out in instruction.inputs for instruction in program.body):
        return set()
    dependent = {signal.out}
    governed: set[int] = set()  # The places that a dependent branch decides.
    followers: set[Instruction] = set()
    known = -1
    while known < len(dependent) + len(governed):
        known = len(dependent) + len(governed)
        for index, instruction in enumerate(program.body):
            inputs = instruction.registers
            if instruction.effect is not None:
                inputs = [each for each in instruction.inputs[:2] if each is not None]
            if index not in governed and dependent.isdisjoint(inputs):
                continue
            if instruction.out is not None:
                dependent.add(instruction.out)
            if instruction.effect is not None:
                followers.add(instruction)
            if instruction.opcode == "branch_unless" and index not in governed:
                governed.update(_decided_by(program, instruction, places))
    return followers


def _decided_by(program: Program, branch: Instruction, places: dict[Instruction, int]) -> range:
    index = places[branch]
    if branch.decides_until is not None:
        assert branch.decides_until.before is not None
        return range(index, places[branch.decides_until.before])
    # In a loop, what stands before the branch also runs after it.
    starts = [
        places[loop.first]
        for loop in program.loops
        if places[loop.first] < index < places[loop.repeat]
    ]
    return range(min(starts, default=index), len(program.body))


def _find_scalars_read_by_all(program: Program) -> None:
    """Every thread loads a scalar, but one thread stores it. The other copies count only if they
    reach a tensor or a branch."""
    spread: set[Register] = set()
    known = -1
    while known < len(spread):
        known = len(spread)
        for instruction in reversed(program.body):
            out = instruction.out
            is_wide = out is not None and (out.lanes > 1 or out in spread)
            if is_wide or instruction.opcode == "branch_unless":
                spread.update(register for register in instruction.registers if register.lanes == 1)
    for access in _accesses(program):
        assert access.access is not None
        access.access.is_read_by_all = access.effect == Effect.LOAD and access.out in spread


def _find_what_ends(loop: Loop, inside: list[Instruction]) -> None:
    """Make the moves that matter to the loop's end compare what they carry."""
    options = loop.repeat.loop
    assert options is not None
    branches = [each for each in inside if each.opcode == "branch_unless"]
    deciding = feeding(inside, branches)
    options.reads_memory = any(each.effect or each.opcode == "clock" for each in deciding)
    options.polls = any(
        each.effect == Effect.ATOMIC or (each.access is not None and each.access.is_volatile)
        for each in deciding
    )
    if options.reads_memory:  # Then what the loop itself writes may end it too.
        writes = [each for each in inside if each.effect in (Effect.STORE, Effect.ATOMIC)]
        deciding = feeding(inside, branches + writes)
    for carry in loop.carries:
        if carry in deciding:
            carry.opcode = "carry"


def feeding(instructions: list[Instruction], ends: list[Instruction]) -> set[Instruction]:
    """`ends`, and those of the instructions on whose results they depend."""
    writers = defaultdict(list)
    for instruction in instructions:
        writers[instruction.out].append(instruction)
    found, unexplored = set(ends), list(ends)
    while unexplored:
        for register in unexplored.pop().registers:
            new = [writer for writer in writers.pop(register, []) if writer not in found]
            found.update(new)
            unexplored += new
    return found
