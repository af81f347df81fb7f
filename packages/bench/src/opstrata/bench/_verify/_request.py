"""What `opstrata verify` was asked, in names that a new process can look up again."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opstrata.bench._cases import Case, from_workload, has_inputs
from opstrata.bench._errors import UsageError, unknown
from opstrata.bench._lookup import AnyOp, find_device, find_dtype, find_ops, load_modules
from opstrata.bench._memory import too_large
from opstrata.bench._verify._api import kernels_of
from opstrata.bench._verify._case import parse_case
from opstrata.bench._verify._isolation import run_isolated
from opstrata.bench._verify._job import Job, ReadyCall
from opstrata.bench._verify._report import Result
from opstrata.bench._verify._subject import subject_of
from opstrata.bench._verify._target import threads
from opstrata.bench._workload import Workload
from opstrata.core import Kernel, registered_ops


@dataclass(frozen=True)
class Request:
    ops: Sequence[str] = ()
    load: Sequence[str] = ()
    kernels: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    device: str | None = None
    seed: int = 42
    case: str | None = None
    workload: Path | None = None

    def run(self, timeout: float) -> Iterator[Result]:
        with threads(1) as before:  # A child that is forked after OpenMP has started would hang.
            for index, job in enumerate(self.jobs()):
                if job.calls or self.ops or (job.subject.op and has_inputs(job.subject.op)):
                    yield from run_isolated(
                        job, functools.partial(self._job, index), timeout, before
                    )
                else:
                    reason = "the op has no input generator"
                    yield Result(job.subject.name, job.kernel_name, "", declined={reason: 1})

    def jobs(self) -> list[Job]:
        load_modules(self.load)
        device, dtypes = find_device(self.device), list(dict.fromkeys(map(find_dtype, self.dtypes)))
        case = None if self.case is None else parse_case(self.case)
        flags = [word for module in self.load for word in ("--load", module)]
        calls: dict[AnyOp, list[ReadyCall]] = {}
        if self.workload is not None:
            flags += ["--workload", str(self.workload)]
            for call in from_workload(
                Workload.load(self.workload), find_ops(self.ops) if self.ops else None
            ):
                calls.setdefault(call.op, []).append(
                    (call.dtype, functools.partial(_made, call, device))
                )
        ops = list(calls) or chosen_ops(self.ops, bool(self.load))
        if case is not None and len(ops) > 1:
            raise UsageError("--case is a case of one op; name that op")
        return [
            Job(
                subject_of(op),
                kernel,
                device,
                dtypes,
                self.seed,
                case,
                None,
                calls.get(op, ()),
                flags,
            )
            for op, kernel in chosen_kernels(ops, self.kernels)
        ]

    def _job(self, index: int) -> Job:
        return self.jobs()[index]


def _made(call: Case, device: torch.device) -> dict[str, Any]:
    if too_large(call, device):
        raise MemoryError
    return call.make(device)


def chosen_ops(names: Sequence[str], loaded: bool) -> list[AnyOp]:
    """The named ops. With none named: those that are not wholly opstrata's if any were loaded."""
    if names or not loaded:
        return find_ops(names)
    theirs = [op for op in registered_ops() if any(map(_is_foreign, op.kernels.values()))]
    return theirs or registered_ops()


def chosen_kernels(ops: Sequence[AnyOp], names: Sequence[str]) -> list[tuple[AnyOp, Kernel]]:
    """A name need only be a kernel of one of the ops."""
    known = [name for op in ops for name in op.kernels]
    for name in names:
        if name not in known:
            raise unknown("kernel", name, known)
    return [
        (op, kernel)
        for op in ops
        if (own := [name for name in names if name in op.kernels]) or not names
        for kernel in kernels_of(subject_of(op), own)
        if kernel is not None
    ]


def _is_foreign(kernel: Kernel) -> bool:
    return not str(getattr(kernel.function, "__module__", "")).startswith("opstrata.")
