"""Run a kernel's survey over some of its grid, and read what that counted."""

import ctypes
from ctypes import c_int64
from dataclasses import dataclass

from opstrata.emulator._engine import binding
from opstrata.emulator._engine.address_space import AddressSpace
from opstrata.emulator._engine.binding import Progress, Settings, Status
from opstrata.emulator._engine.kernel import WORK_BETWEEN_PAUSES, Kernel, load
from opstrata.emulator._lowering.survey import survey_of

_MOST_WORK = 10_000_000_000  # A few seconds. Only a program that is very long gets there.


class AccessCounts(ctypes.Structure):
    """What one load, store or atomic touched, in all the programs that ran.

    Each of its `sectors` is one of the `first_touches`, or comes `from_l1`, or is in `distances`.

    Attributes:
        view: The number of a view that it reached.
        bytes: Those of its lanes.
        sectors: Of 32 bytes, each counted once each time that the instruction runs.
        cache_lines: Of 128 bytes.
        requests: Sectors again, but counted for each lane that does not follow on from the last.
        strays: Not zero if it left its allocation, or wrote outside its tensor.
        first_touches: Sectors that nothing had touched, or for a write, that nothing had written.
        from_l1: Sectors that the same program had just loaded.
        distances: The others, by how long ago they were touched. See `distance_in`.
    """

    _fields_ = (
        ("view", c_int64),
        ("bytes", c_int64),
        ("sectors", c_int64),
        ("cache_lines", c_int64),
        ("requests", c_int64),
        ("strays", c_int64),
        ("first_touches", c_int64),
        ("from_l1", c_int64),
        ("distances", c_int64 * 64),
    )


def distance_in(bucket: int) -> float:
    """How many sectors each resident program asks for between two touches in this bucket."""
    return float(2 ** (bucket / 2))


@dataclass(frozen=True)
class Census:
    """The counts of one run of a survey.

    Attributes:
        programs: How many started.
        is_finished: Whether each of them came to its end.
        blocks: How often each basic block ran.
        accesses: What each access touched.
        heaviest_program: The most lanes that the whole kernel would take in one of them.
        findings: The codes of its faults and hazards.
    """

    programs: int
    is_finished: bool
    blocks: list[int]
    accesses: list[AccessCounts]
    heaviest_program: int
    findings: frozenset[str]


class Surveyor:
    """A kernel's survey, ready for the machine. Without `notes_accesses` it only counts blocks."""

    def __init__(self, kernel: Kernel, notes_accesses: bool = True) -> None:
        self.survey = survey_of(kernel.program, kernel.uses, notes_accesses)
        self._handle = load(self.survey.program, owner=self)
        self._lanes = [block.lanes for block in self.survey.blocks]

    def mean_lanes(self, census: Census) -> float:
        """The work that the whole kernel would take in a mean one of those programs."""
        counts = zip(self._lanes, census.blocks, strict=True)
        return sum(lanes * count for lanes, count in counts) / census.programs

    def run(self, settings: Settings, memory: AddressSpace) -> Census:
        """Memory is left as it was."""
        machine, progress = binding.machine(), Progress()
        arguments, space = memory.packed
        launch = machine.create_launch(
            self._handle, settings, arguments, len(memory.arguments), space
        )
        try:
            status = Status.PAUSED
            while status == Status.PAUSED and progress.work < _MOST_WORK:
                status = machine.run_launch(launch, progress.work + WORK_BETWEEN_PAUSES, progress)
            blocks = (c_int64 * len(self.survey.blocks))()
            accesses = (AccessCounts * len(self.survey.accesses))()
            heaviest = machine.read_census(launch, blocks, accesses)
            codes = [progress.findings[i].code.decode() for i in range(progress.finding_count)]
        finally:
            machine.destroy_launch(launch)
        return Census(
            progress.programs_started,
            status == Status.FINISHED,
            list(blocks),
            list(accesses),
            heaviest,
            frozenset(codes),
        )
