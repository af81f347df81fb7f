"""A kernel that is ready for the machine, and one run of it."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._engine import binding
from opstrata.emulator._engine.address_space import AddressSpace
from opstrata.emulator._engine.binding import Progress, RawFinding, Settings, Status
from opstrata.emulator._engine.printing import print_lanes
from opstrata.emulator._engine.saved_pages import SavedPage, saved_pages
from opstrata.emulator._engine.stores import StoreLog
from opstrata.emulator._ir.locations import Locations, SourceLine
from opstrata.emulator._ir.types import is_float
from opstrata.emulator._lowering.encoding import encode
from opstrata.emulator._lowering.kernel import lower
from opstrata.emulator._lowering.program import Program
from opstrata.emulator._lowering.rules.dots import is_tf32_dot
from opstrata.emulator._lowering.target import Target

# Work is counted in lanes. After this much, some milliseconds, Python gets to handle signals.
WORK_BETWEEN_PAUSES = 2**23


@dataclass(frozen=True)
class Meeting:
    """Two instructions of one program that touched an address with no barrier between them.

    `lanes` pairs a lane of the earlier with the lane of the later that it met.
    """

    earlier: int
    later: int
    program: int
    view: int
    address: int
    lanes: tuple[tuple[int, int], ...]


@dataclass
class Outcome:
    """What a run found. If it faulted, the fault is the last of the findings."""

    findings: list[RawFinding]
    bytes_requested: int
    bytes_moved: int
    stores: StoreLog
    meetings: list[Meeting] = field(default_factory=list)
    pages: list[SavedPage] = field(default_factory=list)  # Only with `saves_pages`.


class Kernel:
    """One specialisation of a Triton function. `library` is the folder of `tl`'s own."""

    def __init__(self, name: str, ir: str, target: Target, library: str) -> None:
        self.name, self.target = name, target
        lowered = lower(ir, target)
        self.parameters, self.uses = lowered.parameters, lowered.uses
        self.program, self.instructions = lowered.program, lowered.program.instructions
        self.locations = Locations(ir, library)
        self._handle = load(lowered.program, owner=self)

    def source_line(self, instruction: int) -> SourceLine:
        return self.locations.source_line(self.instructions[instruction].operation.location)

    @functools.cached_property
    def block_sizes(self) -> frozenset[int]:
        """Each size that a dimension of one of its tensors has."""
        types = (type_ for each in self.instructions for type_ in each.operation.result_types)
        return frozenset(size for type_ in types for size in type_.shape)

    @functools.cached_property
    def has_dots(self) -> bool:
        return any(each.operation.name.startswith("tt.dot") for each in self.instructions)

    @functools.cached_property
    def takes_integer_tensors(self) -> bool:
        pointees = (each.pointee for each in self.parameters if each.pointee is not None)
        return not all(map(is_float, pointees))

    @functools.cached_property
    def tf32_dots(self) -> list[SourceLine]:
        """Where a `tl.dot` cuts float32 operands to tf32."""
        return [
            self.source_line(number)
            for number, instruction in enumerate(self.instructions)
            if is_tf32_dot(instruction)
        ]

    def run(
        self,
        settings: Settings,
        memory: AddressSpace,
        on_work: Callable[[int, float | None], None],
        on_footprint: Callable[[int], None],
    ) -> Outcome:
        """Run the grid to its end or its first fault.

        `on_work` is told, every so often, the work since it was last told and an estimate of what
        is left, or None at the end. It may raise, as a signal handler may, to stop the launch.
        `on_footprint` is lent the address of a `Footprint` of footprint.h, if the launch finishes.
        """
        machine, progress = binding.machine(), Progress()
        arguments, space = memory.packed
        launch = machine.create_launch(
            self._handle, settings, arguments, len(memory.arguments), space
        )
        try:
            status = Status.PAUSED
            while status in (Status.PAUSED, Status.PRINTING):
                before = progress.work
                status = machine.run_launch(launch, before + WORK_BETWEEN_PAUSES, progress)
                if status == Status.PRINTING:
                    program = program_ids(progress.program, tuple(settings.grid))
                    print_lanes(self.instructions[progress.instruction], program, progress.printed)
                unstarted = math.prod(settings.grid) - progress.programs_started
                ahead = progress.work * unstarted / max(progress.programs_started, 1)
                on_work(progress.work - before, ahead if status == Status.PAUSED else None)
            if status == Status.OUT_OF_MEMORY:
                raise Unsupported(
                    f"the launch of {self.name} is too large for the emulator to check"
                )
            if status == Status.FINISHED:
                on_footprint(machine.footprint_of(launch))
            outcome = _outcome(launch, progress)
            if settings.saves_pages:
                outcome.pages = saved_pages(launch)
            return outcome
        finally:
            machine.destroy_launch(launch)


def load(program: Program, owner: object) -> int:
    """Give the machine a program, which it keeps for as long as `owner` lives."""
    encoded = encode(program, binding.opcode_of)
    handle: int = binding.machine().create_kernel(binding.packed(encoded), len(encoded))
    weakref.finalize(owner, binding.machine().destroy_kernel, handle).atexit = False
    return handle


def program_ids(number: int, grid: tuple[int, ...]) -> tuple[int, int, int]:
    """Programs are numbered with axis 0 changing fastest."""
    return number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])


def _outcome(launch: int, progress: Progress) -> Outcome:
    findings = [
        RawFinding.from_buffer_copy(progress.findings[i]) for i in range(progress.finding_count)
    ]
    stores = StoreLog(progress.stores, progress.store_count)
    outcome = Outcome(findings, progress.bytes_requested, progress.bytes_moved, stores)

    def add_meeting(*fields: Any) -> None:
        earlier, later, program, view, address, lanes, count = fields
        pairs = tuple(zip(lanes[0:count:2], lanes[1:count:2], strict=True))
        outcome.meetings.append(Meeting(earlier, later, program, view, address, pairs))

    if progress.meeting_count:
        binding.machine().visit_meetings(launch, binding.MeetingVisitor(add_meeting))
    return outcome
