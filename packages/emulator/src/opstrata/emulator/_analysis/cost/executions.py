"""Say how often each machine instruction runs, from how often the blocks of the kernel's IR ran.

The compiler unrolls, pipelines and hoists, so the two do not correspond one to one. Each loop of
the machine code is matched to the IR's loop with whose source lines it has most in common.
"""

import functools
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opstrata.emulator._analysis.cost.sass import Instruction, Listing
from opstrata.emulator._ir.locations import Locations, SourceLine
from opstrata.emulator._lowering.survey import Survey

_GLOBAL_ACCESSES = ("LDG", "LDGSTS", "STG", "RED", "REDG", "ATOMG")


@dataclass(frozen=True)
class _Loop:
    """A loop of the machine code, each turn of which is `unrolled` turns of the IR's `number`."""

    places: range
    number: int
    unrolled: int


@dataclass(frozen=True)
class _Stretch:
    """Machine instructions with no branch into or out of their midst, and the loop around them."""

    places: range
    loop: _Loop | None


class Correspondence:
    """Between one kernel's machine code and its IR."""

    def __init__(self, listing: Listing, survey: Survey, locations: Locations, threads: int):
        self._survey, self._threads = survey, threads
        self._blocks_of_line: dict[SourceLine, set[int]] = defaultdict(set)
        for number, block in enumerate(survey.blocks):
            for location in {each.operation.location for each in block.instructions}:
                for line in _wherever_saved(tuple(locations.users_lines(location))):
                    self._blocks_of_line[line].add(number)
        placed = [each._replace(lines=_wherever_saved(each.lines)) for each in listing.instructions]
        self._listing = Listing(placed, listing.branches)
        self.has_lines = any(line in self._blocks_of_line for each in placed for line in each.lines)
        self._loops, spare_loops = self._matched_loops()
        rare = self._rare_paths(spare_loops)
        self._stretches = [
            _Stretch(places, self._loop_around(places.start))
            for places in self._straight_runs()
            if not any(places.start in path for path in rare) and not self._is_remainder(places)
        ]

    def executions(self, blocks: Sequence[float]) -> list[float]:
        """For each machine instruction in a mean program, whose blocks run so often."""
        counts = [0.0] * len(self._listing.instructions)
        for stretch in self._stretches:
            loop = None if stretch.loop is None else stretch.loop.number
            whole = 1.0 if loop is None else blocks[self._survey.loops[loop].end]
            chains = Counter(self._listing.instructions[place].lines for place in stretch.places)
            votes: list[float] = []
            for chain, instructions in chains.items():
                known = [line for line in chain if line in self._blocks_of_line]
                if known:
                    votes += [min(self._runs(line, loop, blocks) for line in known)] * instructions
            count = min(statistics.median_high(votes or [whole]), whole)
            if stretch.loop is not None:
                entries = blocks[self._survey.loops[stretch.loop.number].entry]
                count = max(count / stretch.loop.unrolled, min(count, entries))
            counts[stretch.places.start : stretch.places.stop] = [count] * len(stretch.places)
        return counts

    def _runs(self, line: SourceLine, loop: int | None, blocks: Sequence[float]) -> float:
        """How often this loop's body comes to the line. A deeper loop counts once."""
        most = 0.0
        for block in self._blocks_of_line[line]:
            outer = block
            while (own := self._survey.blocks[outer].loop) is not None and own != loop:
                outer = self._survey.loops[own].entry
            # Line numbers are not exact enough to say that code in a loop belongs outside it.
            most = max(most, blocks[outer] if own == loop else float("inf"))
        return most

    def _matched_loops(self) -> tuple[list[_Loop], list[range]]:
        """For each of the IR's loops its longest match, and then the machine loops left over."""
        ends = {start: end for end, start in self._listing.branches.items() if start <= end}
        spans = sorted((range(start, end + 1) for start, end in ends.items()), key=len)
        matched: dict[int, _Loop] = {}
        spare = []
        for index, span in reversed(list(enumerate(spans))):
            inner = [each for each in spans[:index] if each.start in span]
            own = [
                self._listing.instructions[place]
                for place in span
                if not any(place in each for each in inner)
            ]
            number = self._likeliest_loop(own)
            if number is None or number in matched:
                spare.append(span)
            else:
                matched[number] = _Loop(span, number, self._unrolling(own, number))
        return sorted(matched.values(), key=lambda loop: len(loop.places)), spare

    def _likeliest_loop(self, instructions: Sequence[Instruction]) -> int | None:
        votes = Counter[int | None]()
        for line, count in Counter(line for each in instructions for line in each.lines).items():
            loops = {
                self._survey.blocks[block].loop for block in self._blocks_of_line.get(line, ())
            }
            votes.update(dict.fromkeys(loops, count))
        # A line that is hoisted in part is both inside its loop and outside.
        return max(votes, key=lambda loop: (votes[loop], loop is not None), default=None)

    def _unrolling(self, instructions: Sequence[Instruction], loop: int) -> int:
        """By the bytes that a turn moves. The compiler leaves a loop with a product as it is."""
        if any("MMA" in each.opcode for each in instructions):
            return 1
        moved = sum(each.width for each in instructions if _is_global_access(each))
        meant = sum(
            access.width * max(access.registers[0].lanes // self._threads, 1)
            for block in self._survey.blocks
            if block.loop == loop
            for access in block.instructions
            if access.effect is not None
        )
        return max(moved // meant, 1) if meant else 1

    def _rare_paths(self, spare_loops: list[range]) -> list[range]:
        """What an exact division or a sine branches over, unless its operand is extreme."""
        instructions = self._listing.instructions
        skips = [range(at + 1, to) for at, to in self._listing.branches.items() if to > at]
        calls = [place for place, each in enumerate(instructions) if each.opcode == "CALL"]
        rare = list(spare_loops)
        for place in (*calls, *(loop.start for loop in spare_loops)):
            path = min((each for each in skips if place in each), key=len, default=None)
            if path is None or any(loop.places.start in path for loop in self._loops):
                continue
            if not any(_is_global_access(instructions[each]) for each in path):
                rare.append(path)
        return rare

    def _straight_runs(self) -> list[range]:
        instructions, branches = self._listing.instructions, self._listing.branches
        exits = [place for place, each in enumerate(instructions) if each.opcode == "EXIT"]
        cuts = {0, len(instructions), *branches.values(), *(at + 1 for at in (*branches, *exits))}
        return [range(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]

    def _loop_around(self, place: int) -> _Loop | None:
        return next((loop for loop in self._loops if place in loop.places), None)

    def _is_remainder(self, places: range) -> bool:
        """Whether it has the last few turns of an unrolled loop, which count with that loop."""
        instructions = self._listing.instructions[places.start : places.stop]
        if not any(map(_is_global_access, instructions)):
            return False
        number = self._likeliest_loop(instructions)
        return any(
            loop.number == number and loop.unrolled > 1 and self._is_optional(places, loop)
            for loop in self._loops
        )

    def _is_optional(self, places: range, loop: _Loop) -> bool:
        """Whether it comes after the loop, and a branch there may pass over it."""
        branches = self._listing.branches.items()
        return any(loop.places.stop <= at < places.start < to for at, to in branches)


@functools.lru_cache(maxsize=4096)
def _wherever_saved(lines: tuple[SourceLine, ...]) -> tuple[SourceLine, ...]:
    """Triton's cache may give the build of a copy of the kernel's file, whose line comes last."""
    return tuple(
        SourceLine("" if each.file == lines[-1].file else Path(each.file).name, each.line)
        for each in lines
    )


def _is_global_access(instruction: Instruction) -> bool:
    """A table of constants, such as the digits of pi, does not count."""
    return instruction.opcode in _GLOBAL_ACCESSES and "CONSTANT" not in instruction.modifiers
