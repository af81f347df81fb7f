"""Judge two accesses of one program that met at an address with no barrier between them.

The language does not say which thread holds which lane, so any such meeting of two lanes is a
hazard. It is a fault only where the real compiler's layouts put the lanes in different warps, and
nothing that it places between the two accesses can make the warps wait for each other.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from opstrata.emulator._engine.binding import RawFinding
from opstrata.emulator._engine.kernel import Kernel, Meeting
from opstrata.emulator._ir.locations import Locations
from opstrata.emulator._lowering.program import Effect

_BLOCKED = re.compile(
    r"^(#\w+) = #ttg\.blocked<\{sizePerThread = \[(.*?)\], threadsPerWarp = \[(.*?)\], "
    r"warpsPerCTA = \[(.*?)\], order = \[(.*?)\]\}>",
    re.MULTILINE,
)
_ACCESS = re.compile(
    r"\b(?:tt\.|amdg\w*\.buffer_)(?:load|store) (?:.* tensor<([\dx]+)x.*, (#\w+)>|(?!.*tensor<))"
)
# What goes through shared memory, and so may come with a barrier.
_MAY_SYNCHRONISE = re.compile(
    r"\b(ttg|ttng|amdg|amdgpu|rocdl|nvws|gpu)\.(?!buffer_(load|store)\b)[a-z_]+\b(?![<.\"-])|"
    r"\btt\.(reduce|scan|dot|gather|histogram|atomic|call|func|assert|elementwise_inline_asm)"
)
_COLLECTIVE = ("tt.reduce", "tt.scan")


@dataclass(frozen=True)
class _Layout:
    """A blocked layout: each axis is cut among a thread's elements, a warp's threads and warps."""

    shape: list[int]
    per_thread: list[int]
    threads: list[int]
    warps: list[int]
    order: list[int]

    def warp_of(self, lane: int) -> int:
        """The first warp that holds the lane. Others hold copies if the tensor is small."""
        index: list[int] = []
        for size in reversed(self.shape):
            lane, position = divmod(lane, size)
            index.insert(0, position)
        warp = 0
        for axis in reversed(self.order):
            place = index[axis] // (self.per_thread[axis] * self.threads[axis])
            warp = warp * self.warps[axis] + place % self.warps[axis]
        return warp


_SCALAR = _Layout([], [], [], [], [])


class BarrierCheck:
    """For one kernel. `laid_out` gives its IR with layouts, in which each operation's location is
    its line in the emulated IR, or "" if the compiler cannot say."""

    def __init__(self, kernel: Kernel, laid_out: Callable[[], str]) -> None:
        self._kernel = kernel
        self._laid_out = functools.cache(laid_out)
        self._is_proved = functools.lru_cache(maxsize=16)(self._prove)

    def judge(self, meeting: Meeting) -> RawFinding | None:
        earlier, later = (self._kernel.instructions[n] for n in (meeting.earlier, meeting.later))
        code, is_fault = b"lucky_barrier", False
        if earlier.effect == Effect.LOAD:
            # Threads wait for each other in a reduction, and by then their loads are done.
            between = self._kernel.instructions[meeting.earlier : meeting.later]
            if any(instruction.operation.name in _COLLECTIVE for instruction in between):
                return None
            code = b"missing_barrier"
        elif Effect.ATOMIC not in (earlier.effect, later.effect) and self._kernel.target.warps > 1:
            is_fault = self._is_proved(meeting.earlier, meeting.later, meeting.lanes)
        return RawFinding(
            code=b"missing_barrier" if is_fault else code,
            instruction=meeting.later,
            view=meeting.view,
            address=meeting.address,
            other_instruction=meeting.earlier,
            other_program=-1,
            other_access=earlier.effect.value.encode() if earlier.effect else b"",
            program=meeting.program,
            is_fault=is_fault,
        )

    def _prove(self, earlier: int, later: int, lanes: tuple[tuple[int, int], ...]) -> bool:
        text = self._laid_out()
        lines = [line for line in text.splitlines() if not line.startswith("#")]
        first, second = (self._find(text, lines, number) for number in (earlier, later))
        if first is None or second is None:
            return False
        (start, stored_as), (stop, met_as) = first, second
        between = lines[start + 1 : stop] if start < stop else _loop_around(lines, stop, start)
        if any(_MAY_SYNCHRONISE.search(line.partition(" : ")[0]) for line in between):
            return False
        access = self._kernel.instructions[later].access
        if access is not None and access.is_read_by_all:
            return True
        return any(stored_as.warp_of(one) != met_as.warp_of(other) for one, other in lanes)

    def _find(self, text: str, lines: list[str], instruction: int) -> tuple[int, _Layout] | None:
        """The access's line and layout, if it is still one plain access with a blocked layout."""
        wanted, locations = (
            self._kernel.instructions[instruction].operation.line,
            Locations(text, ""),
        )
        found = [
            (index, match)
            for index, line in enumerate(lines)
            if (match := _ACCESS.search(line))
            and any(each.line == wanted for each in locations.lines(line.rpartition(" loc(")[2]))
        ]
        if len(found) != 1:
            return None
        index, match = found[0]
        if match[1] is None:
            return index, _SCALAR
        for name, *fields in _BLOCKED.findall(text):
            if name == match[2]:
                numbers = [list(map(int, re.findall(r"\d+", each))) for each in (match[1], *fields)]
                return index, _Layout(*numbers)
        return None


def _loop_around(lines: list[str], first: int, last: int) -> list[str]:
    """The lines that run after `last` and before `first` runs again, in the outermost loop."""

    def depth(line: str) -> int:
        return len(line) - len(line.lstrip())

    function_body = 4
    start = max(i for i in range(first + 1) if depth(lines[i]) <= function_body)
    stop = min(i for i in range(last, len(lines)) if depth(lines[i]) <= function_body)
    return lines[start:first] + lines[last + 1 : stop]
