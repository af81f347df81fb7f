"""`verify`, and the jobs that a request comes to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opstrata.bench._errors import UsageError
from opstrata.bench._lookup import find_device, find_dtype, find_kernel
from opstrata.bench._verify._case import parse_case
from opstrata.bench._verify._job import Job
from opstrata.bench._verify._report import Report, Result
from opstrata.bench._verify._runner import Finished, results_of, run_job
from opstrata.bench._verify._subject import Subject, subject_of
from opstrata.bench._verify._tensors import tensors_of
from opstrata.core import Kernel


def verify(
    op: Any,
    kernel: str | None = None,
    *,
    example: Sequence[Any] | Mapping[str, Any] | torch.Tensor | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 42,
    case: str | None = None,
) -> Report:
    """Check one kernel of `op`, or each but the reference, on hard inputs and for its contract.

    `op` is an `@op` or its name, and its generator makes the inputs unless `example` gives one
    call's arguments. With an example it may be any `torch.ops` overload. Without a GPU, Triton
    kernels are emulated. `dtype`, `seed` and `case` are as a failure prints them.

    The kernel runs in this process. `opstrata verify` also survives one that crashes or hangs.
    """
    subject = subject_of(op)
    arguments = None if example is None else subject.bind(example)
    if device is None and arguments is not None:
        devices = [tensor.device for tensor in tensors_of(arguments).values()]
        device = next((d for d in devices if d.type not in ("cpu", "meta")), None)
    if any(tensor.is_meta for tensor in tensors_of(arguments or {}).values()):
        raise UsageError(f"{subject.name}: the example needs real values, and has a meta tensor")
    jobs = [
        Job(
            subject,
            each,
            find_device(device),
            dtypes=[] if dtype is None else [find_dtype(dtype)],
            seed=seed,
            case=None if case is None else parse_case(case),
            example=arguments,
        )
        for each in kernels_of(subject, [] if kernel is None else [kernel])
    ]
    return Report(tuple(result for job in jobs for result in run_here(job)))


def kernels_and_dtypes(
    op: Any, kernel: str | None, example: Any
) -> list[tuple[str | None, torch.dtype]]:
    """What `verify` would check, without running anything."""
    subject = subject_of(op)
    arguments = None if example is None else subject.bind(example)
    claims = [
        (None if each is None else each.name, variant.dtype)
        for each in kernels_of(subject, [] if kernel is None else [kernel])
        for variant in Job(subject, each, torch.device("cpu"), example=arguments).variants()
    ]
    return list(dict.fromkeys(claims))


def run_here(job: Job) -> list[Result]:
    with torch.inference_mode(False):
        return results_of(job, [event for event in run_job(job) if isinstance(event, Finished)])


def kernels_of(subject: Subject, names: Iterable[str]) -> Sequence[Kernel | None]:
    """The named kernels; by default all but the reference, unless that is the only one."""
    names = list(dict.fromkeys(names))
    if subject.op is None:
        if names:
            raise UsageError(f"{subject.name} is not an @op, so it has no kernel {names[0]!r}")
        return [None]
    kernels = list(subject.op.kernels.values())
    return [find_kernel(subject.op, name) for name in names] or kernels[:-1] or kernels
