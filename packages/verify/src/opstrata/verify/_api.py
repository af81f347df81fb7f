"""`verify`, and the jobs that its arguments come to."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import find_device, find_dtype
from opstrata.harness.nesting import replaced, tensors_of
from opstrata.verify._assumptions import parse_assumptions
from opstrata.verify._inputs.case import parse_case
from opstrata.verify._report.records import Result
from opstrata.verify._report.report import Report
from opstrata.verify._running.events import Finished, note
from opstrata.verify._running.folding import results_of
from opstrata.verify._running.job import Job, kernels_of
from opstrata.verify._running.progress import Progress
from opstrata.verify._running.runner import run_job
from opstrata.verify._signature import Example
from opstrata.verify._subject import Subject, subject_of

Assume = str | Callable[..., Any] | Iterable[str | Callable[..., Any]]


def verify(
    op: Any,
    kernel: str | None = None,
    *,
    example: Example | None = None,
    reference: Callable[..., Any] | None = None,
    assume: Assume = (),
    strict: bool = False,
    quick: bool = False,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 42,
    case: str | None = None,
    progress: bool | None = None,
) -> Report:
    """Check a kernel on hard inputs, and for what it owes its caller. It needs no GPU.

    The kernel runs in this process. `opstrata verify` also survives one that crashes or hangs.

    Args:
        op: A plain function such as a Triton launcher, an `@op` or its name, or a `torch.ops`
            overload.
        kernel: The name of one of an `@op`'s kernels. By default each but the reference.
        example: One ordinary call's arguments, as a tuple or a dict. The hard ones are derived from
            it, and it is left as it is. An `@op` that has an input generator needs none.
        reference: Plain torch code that takes the same arguments, and writes to the same ones.
            Without it a function is checked for faults, and for agreeing with itself in every
            layout. An `@op` has its own.
        assume: What the kernel may take for granted, so that no other call is made: "contiguous",
            "column_major", "unit_stride", "aligned", "int32_offsets", "finite" or
            "usual_integers", for all tensors or as in "unit_stride:q,k"; or a function
            of the arguments that returns a bool.
        strict: Count each hazard as a failure.
        quick: Run only a few cases of each kind.
        device: Where the kernel runs. By default where the example is, or else on the accelerator.
            On a CPU, Triton kernels are emulated.
        dtype: Only this one. By default the example's, or all that the kernel claims.
        seed: For the random inputs.
        case: Only this one, as a failure names it.
        progress: Show how far it is on standard error. By default, if that is a terminal.

    Returns:
        A `Report`, which is true if all is well.

    Raises:
        ValueError: If the arguments do not fit together. A wrong kernel never raises.

    Example:
        >>> report = verify(softmax_launcher, example=(x,), reference=lambda x: x.softmax(-1))
        >>> assert report.ok, report
    """
    if not isinstance(seed, int):
        raise UsageError(f"seed must be an int, got {seed!r:.60}")
    subject = subject_of(op, example, reference)
    arguments = None if example is None else bound_example(subject, example)
    jobs = [
        Job(
            subject,
            each,
            find_device(device_of(arguments) if device is None else device),
            dtypes=[] if dtype is None else [find_dtype(dtype)],
            seed=seed,
            case=None if case is None else parse_case(case),
            example=arguments,
            assumptions=parse_assumptions(assume),
            is_strict=strict,
            is_quick=quick,
        )
        for each in kernels_of(subject, [] if kernel is None else [kernel])
    ]
    shows_progress = _is_terminal(sys.stderr) if progress is None else progress
    return Report(tuple(result for job in jobs for result in _run_here(job, shows_progress)))


def bound_example(subject: Subject, example: Example) -> dict[str, Any]:
    """The example's arguments by name. Raises UsageError for one that cannot be used."""
    arguments = subject.bind(example)
    for path, tensor in tensors_of(arguments).items():
        if tensor.is_meta:
            raise UsageError(f"{subject.name}: the example needs real values, and {path} is meta")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UsageError(f"{subject.name}: only dense tensors can be varied, and {path} is not")
    try:
        replaced(arguments, tensors_of(arguments))
    except TypeError as error:
        raise UsageError(
            f"{subject.name}: an object that holds a tensor must allow copy.deepcopy ({error})"
        ) from None
    # Or each call would draw from the caller's own.
    generators = {
        n: v.clone_state() for n, v in arguments.items() if isinstance(v, torch.Generator)
    }
    return arguments | generators


def device_of(arguments: dict[str, Any] | None) -> torch.device | None:
    """The GPU that holds the example, if one does."""
    devices = [tensor.device for tensor in tensors_of(arguments or {}).values()]
    return next((device for device in devices if device.type != "cpu"), None)


def _is_terminal(stream: Any) -> bool:
    return stream is not None and bool(stream.isatty())


def _run_here(job: Job, shows_progress: bool) -> list[Result]:
    events = []
    with Progress(job, shows_progress) as progress:
        for event in run_job(job):
            progress.show(event)
            if isinstance(event, Finished):
                events.append(event)
    if events and events[-1].is_fatal:
        text = "its remaining cases were not run; `opstrata verify` goes on in a new process"
        events.append(note(events[-1].variant, text))
    return results_of(job, events)
