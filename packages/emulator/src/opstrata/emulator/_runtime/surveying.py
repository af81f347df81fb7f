"""Estimate a Triton launch from a survey of some of its programs, in place of running it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from opstrata.emulator._analysis.cost.hardware import SECTOR
from opstrata.emulator._analysis.cost.launch import BuiltKernel, estimate_launch
from opstrata.emulator._analysis.cost.traffic import Sample, traffic_of
from opstrata.emulator._analysis.messages import codes_of
from opstrata.emulator._base.findings import Kind
from opstrata.emulator._engine.address_space import AddressSpace, Allocation, View
from opstrata.emulator._engine.binding import Settings, SurveySettings
from opstrata.emulator._engine.survey import Census
from opstrata.emulator._ir.types import WIDTHS, is_float
from opstrata.emulator._lowering.dataflow import ANYWHERE
from opstrata.emulator._runtime.estimating import Estimation

# In lanes, of which the machine does some thousand million in a second.
_WORK_OF_A_SURVEY = 150_000_000
# A launch is also run whole if that is quick, so that later steps have its results. Integers may
# steer those, as the ids of experts do, so more is spent on them.
_MOST_WORK_FOR_FLOATS, _MOST_WORK_FOR_INTEGERS = 30_000_000, 2_000_000_000
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2
_ALL_CODES = codes_of(list(Kind))


class SurveyedLaunch:
    """One launch during an estimate. Its faults are not raised, since its values may be made up."""

    def __init__(
        self,
        estimation: Estimation,
        built: BuiltKernel,
        grid: tuple[int, int, int],
        arguments: Sequence[int | View],
        allocation_at: Callable[[int], Allocation | None],
    ) -> None:
        self._estimation, self._built, self._grid = estimation, built, grid
        self._views = {n: each for n, each in enumerate(arguments) if isinstance(each, View)}
        self._arguments = arguments
        self._allocation_at = allocation_at
        hardware = estimation.hardware
        self._programs = math.prod(grid)
        self._concurrent = min(built.resident(hardware) * hardware.multiprocessors, self._programs)

    def add_step(self, stream: int) -> None:
        estimation, built = self._estimation, self._built
        memory = self._memory()
        sample = self._sample(memory)
        survey, hardware = built.surveyor.survey, estimation.hardware
        traffic = traffic_of(survey, sample, memory.views, hardware, estimation.left_in_l2)
        step, doubts = estimate_launch(built, sample, traffic, hardware), self._doubts(sample)
        touched = [each.view.address for each in traffic if each.view is not None]
        estimation.add(replace(step, doubts=doubts), touched, stream)
        if not estimation.is_trial:
            self._leave_results(sample)

    def _memory(self) -> AddressSpace:
        return AddressSpace(self._arguments, self._built.kernel.uses, self._allocation_at)

    def _settings(self, memory: AddressSpace, stride: int = 0) -> Settings:
        hardware = self._estimation.hardware
        sectors_in_l1 = int(self._built.l1_bytes(hardware)) // SECTOR
        return Settings(
            grid=self._grid,
            full_grid=self._grid,
            is_sampled=True,
            resident_programs=self._concurrent,
            multiprocessors=hardware.multiprocessors,
            has_signals=memory.has_signals,
            has_exact_dots=True,
            allowed_codes=_ALL_CODES,
            survey=SurveySettings(stride, _WORK_OF_A_SURVEY, sectors_in_l1),
        )

    def _sample(self, memory: AddressSpace) -> Sample:
        """A model's layers repeat a launch, which counts the same unless data steer it."""
        surveyor, known = self._built.surveyor, self._estimation.surveys
        key = surveyor, self._grid, *map(_layout, self._arguments)
        if key in known:
            sample: Sample = known[key]
            return sample
        sample = Sample(self._programs, self._concurrent, *self._censuses(memory))
        if not surveyor.survey.steering and not memory.may_grow:
            known[key] = sample
        return sample

    def _censuses(self, memory: AddressSpace) -> tuple[Census, Census, Census]:
        """A `Sample`'s `leading`, `spread` and `paths`. Each stands in for the next if it can."""
        surveyor = self._built.surveyor
        leading = surveyor.run(self._settings(memory, stride=1), memory)
        if leading.programs >= self._programs or not leading.is_finished:
            return leading, leading, leading

        settings = self._settings(memory, _stride_over(self._programs))
        spread = _the_better(surveyor.run(settings, self._memory()), leading, at_least=1)
        has_branches = len(surveyor.survey.blocks) > 1
        if not has_branches:
            return leading, spread, spread

        paths = self._built.path_surveyor.run(settings, self._memory())
        return leading, spread, _the_better(paths, spread, at_least=spread.programs)

    def _doubts(self, sample: Sample) -> tuple[str, ...]:
        doubts = []
        steering = [self._views[n] for n in self._built.surveyor.survey.steering - {ANYWHERE}]
        made_up = [view for view in steering if self._estimation.is_any_made_up([view.address])]
        if made_up:
            names = " and ".join(sorted(str(view.name) for view in made_up))
            doubts.append(f"its work depends on {names}, for which values were made up")
        censuses: tuple[Census, ...] = sample.leading, sample.spread
        if any("uninitialised" in census.findings for census in censuses):
            doubts.append("its work depends on memory that was never written")
        if any(counts.strays for census in censuses for counts in census.accesses):
            doubts.append("it reaches outside its tensors; run it, to see where")
        if self._built.path_surveyor.survey.steering and sample.paths.programs < self._programs:
            seen = f"{sample.paths.programs:,} of its {self._programs:,} programs"
            doubts.append(f"its data decide how long a program is, and only {seen} were looked at")
        if any(
            loop.repeat.loop and loop.repeat.loop.polls for loop in self._built.kernel.program.loops
        ):
            doubts.append("if its programs wait for each other, as for a lock, that is left out")
        if not self._built.correspondence.has_lines:
            doubts.append(
                "it was built with no line numbers, so its loops' instructions are left out"
            )
        if not sample.leading.is_finished:
            doubts.append("a program did not end, so it takes longer than this")
        return tuple(doubts)

    def _leave_results(self, sample: Sample) -> None:
        kernel, estimation = self._built.kernel, self._estimation
        used = {number: view for number, view in self._views.items() if number in kernel.uses}
        written = [number for number in used if kernel.uses[number].is_written]
        pointees = [kernel.parameters[number].pointee or "i8" for number in written]
        gives_integers = any(not is_float(each) and WIDTHS[each] > 1 for each in pointees)
        most = _MOST_WORK_FOR_INTEGERS if gives_integers else _MOST_WORK_FOR_FLOATS
        work = self._programs * self._built.surveyor.mean_lanes(sample.paths)
        is_run = work <= most and sample.leading.is_finished
        if is_run:
            memory = self._memory()
            kernel.run(self._settings(memory), memory, _ignore, _ignore)
        if not is_run or estimation.is_any_made_up(view.address for view in used.values()):
            for number, pointee in zip(written, pointees, strict=True):
                estimation.mark_made_up(used[number].address, is_float(pointee))


def _the_better(census: Census, fallback: Census, at_least: int) -> Census:
    """Programs that are taken from all over the grid do not finish if they wait for neighbours."""
    return census if census.is_finished and census.programs >= at_least else fallback


def _ignore(*news: object) -> None:
    pass


def _layout(argument: int | View) -> object:
    if isinstance(argument, int):
        return argument
    return argument.tensor._replace(address=argument.address % SECTOR)


def _stride_over(programs: int) -> int:
    """Steps of this size visit each program once, and any number of them are evenly spread."""
    stride = max(round(programs * _GOLDEN_SHARE), 2)
    while math.gcd(stride, programs) > 1:
        stride += 1
    return stride
