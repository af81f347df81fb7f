"""Run one launch in the current session, and report what it shows."""

import functools
import math
import threading
from collections.abc import Callable, Sequence

from opstrata.emulator._analysis.barriers import BarrierCheck
from opstrata.emulator._analysis.cost.launch import BuiltKernel
from opstrata.emulator._analysis.messages import Context, codes_of
from opstrata.emulator._analysis.trials import Trial
from opstrata.emulator._base import gpus
from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._engine.address_space import AddressSpace, Allocation, View
from opstrata.emulator._engine.binding import Settings
from opstrata.emulator._engine.kernel import Kernel, Outcome
from opstrata.emulator._runtime.estimating import Estimation
from opstrata.emulator._runtime.memory import Block
from opstrata.emulator._runtime.session import KernelRun, Launch, OverBudget, Session, report_races
from opstrata.emulator._runtime.surveying import SurveyedLaunch

# Kernels from several threads run one at a time, so that atomics are atomic among them too.
_running = threading.RLock()
_work_in_process = [0]
_SAMPLED_PROGRAMS = 5  # On each axis. See `sampled_id` in launch.cpp.
_WORK_TO_START = 1_000_000  # What Python spends on a launch, which matters if only a sample runs.


def work_done() -> int:
    """In all launches of this process so far, in lanes."""
    return _work_in_process[0]


class PreparedLaunch:
    """A kernel with its grid and its arguments. A graph runs one many times, and so what the
    machine is told of it is worked out only once. `is_dependent` is its `launch_pdl`, and `built`
    asks the real compiler, which only an estimate needs."""

    def __init__(
        self,
        kernel: Kernel,
        barriers: BarrierCheck,
        built: Callable[[], BuiltKernel],
        launch: Launch,
        arguments: Sequence[int | View],
        stream: int,
        is_dependent: bool,
        pinned: Sequence[Block],
    ) -> None:
        self._stream, self._is_dependent, self._pinned = stream, is_dependent, pinned
        names = [each.name or "memory" for each in arguments if not isinstance(each, int)]
        self._label = " ".join([kernel.name, *names]).encode()
        self._has_races = False
        self._kernel, self._barriers, self._built = kernel, barriers, built
        self._launch, self._arguments = launch, arguments
        self._prepared: tuple[Session, Settings, AddressSpace] | None = None

    def run(
        self, session: Session, storages_used: object = None, trial: Trial | None = None
    ) -> None:
        """Raises KernelFault, once the hazards that came before the fault have been listed.

        `trial` is told what it wrote.
        """
        kernel, launch, probe = self._kernel, self._launch, session.probe
        if problem := gpus.grid_problem(launch.grid, session.gpu.platform):
            session.raise_unless_allowed(Hazard(Kind.GRID_LIMIT, problem, kernel.name))
            return
        if session.estimation is not None:
            if min(launch.grid) > 0:
                self._estimate(session, session.estimation)
            return
        session.record_launch(launch)
        if min(launch.grid) <= 0:
            if trial is not None:
                trial.add_launch(kernel, self._arguments, [], [])
            return
        settings, memory = self._prepared_for(session)
        settings.saves_pages = trial is not None
        if probe.samples_grids:
            session.work += _WORK_TO_START
        if session.work + math.prod(settings.grid) * len(kernel.instructions) > probe.budget:
            raise OverBudget
        outcome = self._run_in_order(session, settings, memory)
        if trial is not None:
            trial.add_launch(kernel, self._arguments, memory.views, outcome.pages)
        if probe.keeps_runs:
            session.runs.append(KernelRun(kernel, outcome.stores, storages_used))
        session.bytes_requested += outcome.bytes_requested
        session.bytes_moved += outcome.bytes_moved
        if outcome.findings or outcome.meetings:
            self._report(session, outcome, memory)
        if self._has_races:
            report_races()

    def _estimate(self, session: Session, estimation: Estimation) -> None:
        runtime, allocation_at = session.runtime, functools.partial(_allocation_at, session)
        assert runtime is not None
        grid = self._launch.grid
        surveyed = SurveyedLaunch(estimation, self._built(), grid, self._arguments, allocation_at)
        try:
            for block in self._pinned:
                runtime.open_pinned(block)
            with _running:
                surveyed.add_step(self._stream)
        finally:
            runtime.close_pinned()

    def _run_in_order(self, session: Session, settings: Settings, memory: AddressSpace) -> Outcome:
        runtime, on_work = session.runtime, functools.partial(_count_work, session)

        def check(footprint: int) -> None:
            if runtime is not None:
                stream = self._launch.device, self._stream
                found = runtime.check_launch(self._label, *stream, self._is_dependent, footprint)
                self._has_races = found

        try:
            for block in self._pinned:
                assert runtime is not None
                runtime.open_pinned(block)
            with _running:
                return self._kernel.run(settings, memory, on_work, check)
        finally:
            if runtime is not None and (self._pinned or memory.may_grow):
                runtime.close_pinned()

    def _prepared_for(self, session: Session) -> tuple[Settings, AddressSpace]:
        if self._prepared is not None and self._prepared[0] is session:
            return self._prepared[1:]
        kernel, platform, probe = self._kernel, session.gpu.platform, session.probe
        allocation_at = functools.partial(_allocation_at, session)
        memory = AddressSpace(self._arguments, kernel.uses, allocation_at)
        grid = self._launch.grid
        settings = Settings(
            grid=tuple(min(n, _SAMPLED_PROGRAMS) for n in grid) if probe.samples_grids else grid,
            full_grid=grid,
            is_sampled=probe.samples_grids,
            logs_stores=probe.keeps_runs,
            resident_programs=gpus.resident_programs(platform, kernel.target.warps),
            multiprocessors=gpus.multiprocessors(platform),
            has_signals=memory.has_signals,
            tracks_overflow=memory.can_overflow,
            counts_bytes=probe.counts_bytes,
            has_exact_dots=probe.has_exact_dots,
            has_nan_for_undefined=probe.has_nan_for_undefined,
            allowed_codes=codes_of(session.allowed.kinds_in(kernel.name)),
        )
        if not memory.may_grow:
            self._prepared = session, settings, memory
        return settings, memory

    def _report(self, session: Session, outcome: Outcome, memory: AddressSpace) -> None:
        judged = (self._barriers.judge(meeting) for meeting in outcome.meetings)
        findings = outcome.findings + [finding for finding in judged if finding is not None]
        context = Context(self._kernel, self._launch.grid, memory)
        faults = [context.describe(finding) for finding in findings if finding.is_fault]
        faults = [fault for fault in faults if not session.lets_pass(fault)]
        for finding in findings:
            if not finding.is_fault and not (faults and session.is_strict):
                session.hazard(context.describe(finding))
        if faults:
            raise session.fault(faults[0])


def _count_work(session: Session, done: int, ahead: float | None) -> None:
    session.work += done
    _work_in_process[0] += done
    if ahead is None:
        return
    # The first programs of a sample matter most, so they run even if the rest will not.
    expected = session.work if session.probe.samples_grids else session.work + ahead
    if expected > session.probe.budget:
        raise OverBudget


def _allocation_at(session: Session, address: int) -> Allocation | None:
    if session.runtime is not None and (block := session.runtime.block_at(address)):
        session.runtime.open_pinned(block)
        return block.allocation
    declared = (views[0].allocation for views in (session.probe.bounds or {}).values())
    return next((allocation for allocation in declared if allocation.holds(address)), None)
