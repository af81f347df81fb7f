"""The state of one emulated GPU: what it is, what has run on it, and what that showed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opstrata.emulator._base.findings import Hazard, KernelFault, Kind, Unsupported

if TYPE_CHECKING:
    from opstrata.emulator._engine.address_space import View
    from opstrata.emulator._engine.kernel import Kernel
    from opstrata.emulator._engine.stores import StoreLog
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


@dataclass
class EmulatedGpu:
    """What has happened in an `emulate` block so far.

    Attributes:
        platform: The GPU that is emulated.
        launches: Each launch that ran, in order. That includes an autotuner's trials and a graph's
            replays.
        hazards: Each hazard, once for each source line.
        faults: Each `KernelFault` that was raised. The block fails at its end unless this is
            empty, so a test that expects a fault inside the block clears it.
    """

    platform: "Platform"
    launches: list[Launch] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)
    faults: list[KernelFault] = field(default_factory=list)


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
        has_exact_dots: `tl.dot` has neither tf32 nor Hopper's short fp8 sums.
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
    `gap_log` is a file through which child processes tell their parent what was unsupported.
    """

    gpu: EmulatedGpu
    runtime: "Runtime | None"
    is_strict: bool = False
    compiles: bool = False
    probe: Probe = Probe()
    unsupported: list[Unsupported] = field(default_factory=list)
    gap_log: Path | None = None
    runs: list[KernelRun] = field(default_factory=list)
    configs: list[tuple[object, int]] = field(default_factory=list)
    work: int = 0
    bytes_requested: int = 0
    bytes_moved: int = 0

    def fault(self, finding: Hazard) -> KernelFault:
        """Record a fault, which the caller raises."""
        # The record is a twin, since what is raised gains a traceback that holds the tensors.
        self.gpu.faults.append(KernelFault(finding))
        return KernelFault(finding)

    def take_unsupported(self) -> list[Unsupported]:
        """What could not be emulated since the last call, here or in a child process."""
        found, self.unsupported = self.unsupported, []
        if self.gap_log is not None and (logged := self.gap_log.read_text(encoding="utf-8")):
            found += map(Unsupported, logged.splitlines())
            self.gap_log.write_text("")
        return found

    def hazard(self, finding: Hazard) -> None:
        if self.is_strict:
            raise self.fault(finding)
        if all(hazard_key(known) != hazard_key(finding) for known in self.gpu.hazards):
            self.gpu.hazards.append(finding)


def hazard_key(hazard: Hazard) -> tuple[Kind, str, int]:
    """Hazards with the same key are listed once."""
    return hazard.kind, hazard.file or hazard.kernel, hazard.line


# Blocks nest, and like the patches that they rely on they hold for the whole process.
_sessions: list[Session] = []


def current_session() -> Session | None:
    return _sessions[-1] if _sessions else None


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
        session.unsupported.append(Unsupported(str(reason)))
        if session.gap_log is not None:
            with session.gap_log.open("a", encoding="utf-8") as log:
                print(" ".join(str(reason).split()), file=log)
    return reason if isinstance(reason, Unsupported) else Unsupported(reason)
