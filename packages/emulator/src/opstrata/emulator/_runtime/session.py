"""The state of one emulated GPU: what it is, what has run on it, and what that showed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from opstrata.emulator._base.cost import Cost
from opstrata.emulator._base.findings import (
    Hazard,
    KernelFault,
    Unsupported,
    finding_of,
    hazard_key,
)
from opstrata.emulator._runtime.allowing import Allowances, with_consequence
from opstrata.emulator._runtime.news import News, gap_here
from opstrata.emulator._runtime.races import describe
from opstrata.emulator._runtime.watched_list import WatchedList

if TYPE_CHECKING:
    from opstrata.emulator._engine.address_space import View
    from opstrata.emulator._engine.kernel import Kernel
    from opstrata.emulator._engine.stores import StoreLog
    from opstrata.emulator._runtime.estimating import Estimation
    from opstrata.emulator._runtime.runtime import Runtime
    from opstrata.platforms import Platform


@dataclass(frozen=True)
class Launch:
    """One launch of a Triton kernel.

    Attributes:
        kernel: Its name.
        grid: On all three axes.
        device: The GPU's index.
    """

    kernel: str
    grid: tuple[int, int, int]
    device: int


class Relatives(Protocol):
    """The other processes that share a session. See _session/family.py."""

    def catch_up(self) -> None:
        """Take in what the descendants have found since the last call."""

    def tell(self, news: News) -> None:
        """Pass these on to the ancestors."""

    def tell_launch(self, launch: Launch) -> None:
        """Pass this on to the ancestors."""

    def tell_fault(self, fault: KernelFault) -> None:
        """Pass this on to the ancestors."""

    def withdraw_cleared_faults(self) -> None:
        """Tell the ancestors which faults are no longer in `gpu.faults`."""


_LISTS = ("launches", "hazards", "faults", "allowed_faults")


@dataclass
class EmulatedGpu:
    """What has happened in an `emulate` block so far, in this process and in its children.

    Attributes:
        platform: The GPU that is emulated.
        launches: Each launch that ran, in order. That includes an autotuner's trials and a graph's
            replays. Those of a child process come grouped, and not in order.
        hazards: Each hazard, once for each source line.
        faults: Each `KernelFault` that was raised. The block fails at its end unless this is
            empty, so a test that expects a fault inside the block clears it.
        allowed_faults: Each fault that `allow` let pass, once for each source line. Its message
            ends with what became of the launch.
    """

    platform: "Platform"
    launches: list[Launch] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    faults: list[KernelFault] = field(default_factory=list)
    allowed_faults: list[Hazard] = field(default_factory=list, init=False)
    _relatives: Relatives | None = field(default=None, init=False, repr=False, compare=False)

    def estimate(self, call: Callable[[], object]) -> Cost:
        """Estimate how long this GPU would take for the work that `call` gives it.

        `call` runs once, at its real sizes. Of a large Triton launch only some programs are looked
        at, and a large torch op is not computed, so what the call returns or writes is unspecified:
        a new tensor of floats that was not computed holds NaN.
        Its launches are neither checked nor listed. The time is the GPU's alone, from an empty L2,
        as `triton.testing.do_bench` measures it when the host keeps ahead.

        Args:
            call: Takes no arguments.

        Returns:
            The `Cost`, with a `Step` for each launch and op. Print it to see them.

        Raises:
            Unsupported: For a GPU other than the A100, H100, H200 and B200.
            RuntimeError: Outside this GPU's own block, or inside another estimate.

        Example:
            >>> with emulate("h100") as gpu:
            ...     x = torch.empty(8192, 4096, dtype=torch.bfloat16, device="cuda")
            ...     print(gpu.estimate(lambda: my_norm(x)))
        """
        session = current_session()
        if session is None or session.gpu is not self:
            raise RuntimeError("estimate() works only inside the emulate() block of its own GPU")
        if not callable(call):
            raise TypeError(
                f"estimate() takes a function, such as `lambda: f(x)`, got {type(call).__name__}"
            )
        return session.estimate(call)

    if not TYPE_CHECKING:  # A type checker would take these to mean that any attribute exists.

        def __getattribute__(self, name: str) -> Any:
            if name in _LISTS and self._relatives is not None:
                record_races()
                self._relatives.catch_up()
            return super().__getattribute__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "faults" and self._relatives is not None:
                vars(self)[name] = WatchedList(value, self._relatives.withdraw_cleared_faults)
                self._relatives.withdraw_cleared_faults()
            else:
                super().__setattr__(name, value)


class OverBudget(BaseException):
    """The work would take too long. Not an Exception, so that no launcher swallows it."""


@dataclass(frozen=True)
class Probe:
    """How opstrata's own tools vary a run. An `emulate` block has these defaults.

    Attributes:
        bounds: For the address of a storage, the tensors in it that a kernel may touch. Then any
            other storage may be touched anywhere. None holds each pointer to its own tensor.
        budget: More work than this raises OverBudget.
        config: Which one of an autotuner's configs runs, afresh at each launch. None tries each.
        counts_bytes: Add up the traffic, in the session's `bytes_requested` and `bytes_moved`.
        has_exact_dots: `tl.dot` is a chain of FMAs, with none of the tensor cores' losses.
        has_nan_for_undefined: A masked load with no `other=` gives NaN, and not zero.
        reaches_host: Says whether a kernel may be given this storage, though it is the host's.
        keeps_runs: List each launch in the session's `runs`, which keeps its tensors alive.
        samples_grids: Run only a few programs of each launch, the last ones first.
    """

    bounds: "Mapping[int, list[View]] | None" = None
    budget: float = math.inf
    config: int | None = None
    counts_bytes: bool = False
    has_exact_dots: bool = False
    has_nan_for_undefined: bool = False
    keeps_runs: bool = False
    reaches_host: "Callable[[Any], bool] | None" = None
    samples_grids: bool = False


@dataclass(frozen=True)
class KernelRun:
    """One launch in detail. Two launches have the same `kernel` unless Triton compiled anew."""

    kernel: "Kernel"
    stores: "StoreLog"
    memory: object  # The tensors' storages, so that no later tensor gets their addresses.


@dataclass
class Session:
    """One block in which Triton launches are emulated.

    `runtime` stands in for torch.cuda, and is None where kernels run on plain CPU tensors.
    `configs` has each config that the probe chose, with how many there were to choose from.
    `is_private` is true of the sessions of opstrata's own tools, and false of a user's.
    `tries_each_config` is false with `autotune="first"`.
    `news` is for the summary and the report, and stays whole when a user clears the GPU's lists.
    """

    gpu: EmulatedGpu
    runtime: "Runtime | None"
    is_strict: bool = False
    compiles: bool = False
    probe: Probe = Probe()
    unsupported: list[Unsupported] = field(default_factory=list)
    runs: list[KernelRun] = field(default_factory=list)
    configs: list[tuple[object, int]] = field(default_factory=list)
    work: int = 0
    bytes_requested: int = 0
    bytes_moved: int = 0
    allowed: Allowances = field(default_factory=Allowances)
    is_private: bool = True
    tries_each_config: bool = True
    news: News = field(default_factory=News)
    estimation: "Estimation | None" = None
    _relatives: Relatives | None = None
    _made_up: set[int] = field(default_factory=set)
    _interned: dict[Launch, Launch] = field(default_factory=dict)

    def estimate(self, call: Callable[[], object], keeps_noise: bool = False) -> Cost:
        """With `keeps_noise`, the floats that are made up stay, for later estimates to use."""
        # Imported here, since pytest imports this module in every run and torch takes seconds.
        from opstrata.emulator._runtime.estimating import Estimation

        assert self.runtime is not None
        if self.estimation is not None:
            raise RuntimeError("estimate() cannot be called inside another estimate")
        estimation = self.estimation = Estimation(self.runtime, self._made_up)
        try:
            with self.runtime.estimating():
                call()
        finally:
            self.estimation = None
            if not keeps_noise:
                estimation.poison_noise()
        return estimation.cost()

    def share_with(self, relatives: Relatives | None) -> None:
        self._relatives = self.gpu._relatives = relatives
        self.gpu.faults = list(self.listed("faults"))

    def listed(self, name: str) -> list[Any]:
        """One of the GPU's lists as it stands, without the cost of asking child processes."""
        found: list[Any] = vars(self.gpu)[name]
        return found

    def record_launch(self, launch: Launch) -> None:
        self.take_in_launches(launch, 1)
        if self._relatives is not None:
            self._relatives.tell_launch(launch)

    def fault(self, finding: Hazard) -> KernelFault:
        """Record a fault, which the caller raises."""
        # The record is a twin, since what is raised gains a traceback that holds the tensors.
        twin = KernelFault(finding)
        self.listed("faults").append(twin)
        if self._relatives is not None:
            self._relatives.tell_fault(twin)
        return KernelFault(finding)

    def lets_pass(self, fault: Hazard) -> bool:
        """Whether the fault is allowed. If so, it is listed as such."""
        if fault.kind not in self.allowed.kinds_in(fault.kernel):
            return False
        if not _has_line_of(fault, self.listed("allowed_faults")):
            self.record(News(allowed_faults=[with_consequence(fault)]))
        return True

    def raise_unless_allowed(self, fault: Hazard) -> None:
        if not self.lets_pass(fault):
            raise self.fault(fault)

    def hazard(self, finding: Hazard) -> None:
        if self.is_strict:
            self.raise_unless_allowed(finding)
        elif not _has_line_of(finding, self.listed("hazards")):
            self.record(News(hazards=[finding]))

    def record(self, news: News) -> None:
        """For anything but launches and faults, which have methods of their own."""
        self.take_in(news)
        if self._relatives is not None:
            self._relatives.tell(news)

    def take_in(self, news: News) -> None:
        """List these in this process only."""
        self.news.add(news)
        for name, found in (("hazards", news.hazards), ("allowed_faults", news.allowed_faults)):
            known = self.listed(name)
            known += [finding for finding in found if not _has_line_of(finding, known)]
        self.unsupported += [Unsupported(gap.reason) for gap in news.gaps]

    def take_in_launches(self, launch: Launch, count: int) -> None:
        """List these in this process only."""
        # Equal launches share one object, so that each costs a long run only a pointer.
        launch = self._interned.setdefault(launch, launch)
        self.listed("launches").extend([launch] * count)
        self.news.launches[launch.kernel] += count

    def catch_up(self) -> None:
        """Take in what child processes have found, and the host's races that are yet to be told."""
        record_races()
        if self._relatives is not None:
            self._relatives.catch_up()

    def take_news(self) -> News:
        """What has happened since the last call, here or in a child. It empties the GPU's lists."""
        self.catch_up()
        news, self.news = self.news, News()
        news.add(News(faults=[finding_of(fault) for fault in self.listed("faults")]))
        for name in _LISTS:
            self.listed(name).clear()
        self.unsupported.clear()
        return news


def _has_line_of(finding: Hazard, known: list[Hazard]) -> bool:
    return any(hazard_key(each) == hazard_key(finding) for each in known)


# Blocks nest, and like the patches that they rely on they hold for the whole process.
_sessions: list[Session] = []


def current_session() -> Session | None:
    return _sessions[-1] if _sessions else None


def users_session() -> Session | None:
    """The innermost session that a user started, by a block, the command or the plugin."""
    for session in reversed(_sessions):
        if not session.is_private:
            return session
    return None


def current_estimation() -> "Estimation | None":
    return _sessions[-1].estimation if _sessions else None


def current_runtime() -> "Runtime | None":
    for session in reversed(_sessions):
        if session.runtime is not None:
            return session.runtime
    return None


@contextmanager
def activated(session: Session) -> Iterator[Session]:
    _sessions.append(session)
    try:
        yield session
    finally:
        _sessions[:] = [each for each in _sessions if each is not session]


def unsupported(reason: str | Unsupported) -> Unsupported:
    """Record that something cannot be emulated, so that swallowing it does not pass a test."""
    if (session := current_session()) is not None:
        session.record(News(gaps=[gap_here(str(reason))]))
    return reason if isinstance(reason, Unsupported) else Unsupported(reason)


def record_races() -> KernelFault | None:
    """List the races that the device has found. Gives the first that is a fault."""
    session, runtime = current_session(), current_runtime()
    if session is None or runtime is None:
        return None
    fault = None
    # A hazard beside a fault mostly has the same cause.
    for race in sorted(runtime.new_races(), key=lambda race: not race.is_fault):
        finding = describe(race)
        if not race.is_fault and not session.is_strict:
            session.hazard(finding)
        elif not session.lets_pass(finding):
            fault = session.fault(finding)
            break
    return fault


def report_races() -> None:
    if (fault := record_races()) is not None:
        raise fault
