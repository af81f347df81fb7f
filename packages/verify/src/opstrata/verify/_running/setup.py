"""Get ready to make a job's calls: learn what can be learnt from its example or its generator."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.errors import UsageError, in_a_line
from opstrata.harness.lookup import generator_for, shapes_for
from opstrata.harness.nesting import Arguments, leaves, map_tensors, parameter_of, tensors_of
from opstrata.harness.tensors import (
    Results,
    bits,
    copies_of,
    copy_of,
    is_number_type,
)
from opstrata.signatures import InputGenerator
from opstrata.verify import _emulator, _torch
from opstrata.verify._checks.call import KernelCall
from opstrata.verify._checks.target import Target
from opstrata.verify._findings import Failed, NotRun
from opstrata.verify._inputs.example import ExampleInputs, ReadyCalls, Structure
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._inputs.values import refilled
from opstrata.verify._lending import on_device
from opstrata.verify._planning.example_reading import ExampleReader, with_outputs_cleaned
from opstrata.verify._running.job import FLOATS, Job, Variant, dtype_of
from opstrata.verify._subject import Subject

_PROBE_BUDGET = 3_000_000_000


class Setup:
    """Builds the `CallMaker` and the `Target` for each of a job's variants.

    Calls are made on the CPU, and go to the job's device only for the kernel.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        default = torch.get_default_device()
        self._default_device = None if default.type == "cpu" else torch.device(default.type)

    def maker(
        self, variant: Variant, shapes: Sequence[Mapping[str, Any]] = (), device: str = "cpu"
    ) -> CallMaker:
        """`shapes` replace the standard ones. A generator makes its tensors on `device`."""
        job = self._job
        return CallMaker(
            self.subject,
            self._factory(variant, device),
            shapes or self._shapes(variant),
            variant.signature,
            job.seed,
            job.assumptions,
            job.example,
        )

    def target(self, variant: Variant, kernel_threads: int) -> Target:
        return self._target(self.subject, variant, kernel_threads)

    def _target(self, subject: Subject, variant: Variant, kernel_threads: int = 1) -> Target:
        job = self._job
        return Target(
            subject,
            job.kernel,
            job.device,
            variant.signature,
            kernel_threads,
            self._host_paths(variant),
            self._default_device,
        )

    def emulation(self) -> AbstractContextManager[object]:
        """Holds a stand-in for the whole job, so that what a kernel keeps on it stays."""
        job = self._job
        return Target(job.subject, job.kernel, job.device).emulation()

    @functools.cached_property
    def subject(self) -> Subject:
        """The job's, with what it writes and where its reference runs filled in."""
        job, subject = self._job, self._job.subject
        call = self._on_cpu if job.example is not None else self._first_generated()
        if subject.reference is not None and call is not None:
            subject = subject.with_reference_placed(call, job.device)
        if subject.function is None:
            return subject
        return self._with_what_it_writes(subject)

    def _first_generated(self) -> Arguments | None:
        variants = self._job.variants()
        if self._job.calls or not variants:
            return None
        try:
            generator = self._generated(variants[0], "cpu", draw=0)
            return self._job.subject.bind(generator.generate(**self._shapes(variants[0])[0]))
        except UsageError:
            raise
        except Exception:
            return None

    @functools.cached_property
    def _on_cpu(self) -> dict[str, Any]:
        assert self._job.example is not None
        return on_device(copies_of(self._job.example, "cpu"), torch.device("cpu"))

    def _host_paths(self, variant: Variant) -> list[str]:
        """The tensors that the example, or the generator, keeps on the CPU beside a GPU's."""
        job, arguments = self._job, self._job.example
        target = Target(job.subject, job.kernel, job.device, variant.signature)
        if arguments is None and not job.calls and target.device.type != "cpu":
            try:
                with target.emulation():
                    generator = self._generated(variant, target.device, draw=0)
                    arguments = generator.generate(**self._shapes(variant)[0])
            except Exception:
                return []
        tensors = tensors_of(arguments or {})
        on_host = [path for path, tensor in tensors.items() if tensor.is_cpu]
        return on_host if len(on_host) < len(tensors) else []

    def _with_what_it_writes(self, subject: Subject) -> Subject:
        """What the reference writes, or with no reference what the function changes."""
        names = tuple(dict.fromkeys(map(parameter_of, tensors_of(self._on_cpu))))
        if subject.reference is not None:
            written = _written_by_reference(subject, self._on_cpu)
        else:
            written = self._changed_by_function(replace(subject, mutated=names))
        mutated = tuple(name for name in self._on_cpu if name in map(parameter_of, written))
        attributes = tuple(path for path in written if "." in path)
        return replace(subject, mutated=mutated, attributes=attributes)

    def _changed_by_function(self, subject: Subject) -> set[str]:
        """Twice, since an output may happen to hold the right values already."""
        changed: set[str] = set()
        target = self._target(subject, self._job.variants()[0])
        for values in (self._on_cpu, map_tensors(_jittered, self._on_cpu)):
            try:
                after = _probed(target, values)
            except (Failed, NotRun):  # The first case will say why, if no write is forbidden.
                return changed if values is not self._on_cpu else set(tensors_of(values))
            for path, before in tensors_of(values).items():
                if not torch.equal(bits(before), bits(after[path])):
                    changed.add(path)
        return changed

    @functools.cached_property
    def _example(self) -> tuple[dict[str, Any], Structure]:
        subject = self.subject
        example, outputs = with_outputs_cleaned(subject, self._on_cpu, self._job.seed)
        if subject.reference is not None:
            structure = ExampleReader(subject, example, self._reference_takes).structure()
        elif subject.function is not None and not _emulator.is_real_gpu(self._job.device):
            target = self._target(subject, self._job.variants()[0])
            takes = functools.partial(_runs_without_fault, target)
            structure = ExampleReader(subject, example, takes).structure()
        else:  # A wrong guess at a size could crash it.
            structure = Structure()
        return example, replace(structure, outputs=outputs)

    def _reference_takes(self, arguments: Arguments) -> bool:
        try:
            self.subject.reference_results(arguments)
        except Exception:
            return False
        return True

    def _shapes(self, variant: Variant) -> Sequence[Mapping[str, Any]]:
        job = self._job
        if job.calls:
            return [{"call": i} for i, (dtype, _) in enumerate(job.calls) if dtype == variant.dtype]
        if job.example is not None:
            return [self._example[1].shape]
        assert job.subject.op is not None
        generator = self._generated(variant, "cpu", draw=0)
        try:
            return shapes_for(job.subject.op) or [{}]
        except UsageError:
            if _has_defaults(generator):
                return [{}]
            raise

    def _factory(self, variant: Variant, device: str) -> Callable[[int], InputGenerator]:
        """A function from a case's draw to a fresh generator."""
        job = self._job
        if job.calls:
            return lambda draw: ReadyCalls([make for _, make in job.calls])
        if job.example is None:
            return functools.partial(self._generated, variant, device)
        example, structure = self._example
        example = _in_dtype(example, variant.dtype)
        return lambda draw: ExampleInputs(example, structure, job.seed + draw, redraws=draw > 0)

    def _generated(self, variant: Variant, device: torch.device | str, draw: int) -> InputGenerator:
        job = self._job
        assert job.subject.op is not None
        try:
            return generator_for(
                job.subject.op,
                variant.dtype,
                device,
                format_signature=variant.signature,
                seed=job.seed + draw,
            )
        except UsageError as error:
            raise UsageError(f"{error}, or give an example call") from None


def _probed(target: Target, arguments: Arguments) -> Results:
    with target.emulation():
        return target.wherever_it_runs(
            lambda: KernelCall(target, arguments, {}).run(_PROBE_BUDGET).on_host
        )


def _runs_without_fault(target: Target, arguments: Arguments) -> bool:
    try:
        _probed(target, arguments)
    except (Failed, NotRun):
        return False
    return True


def _written_by_reference(subject: Subject, example: Arguments) -> set[str]:
    copies = copies_of(example)
    given = tensors_of(copies)
    versions = {path: _torch.version_of(tensor) for path, tensor in given.items()}
    try:
        with torch.no_grad():
            returned = subject.run_reference(copies)
    except Exception as error:
        raise UsageError(
            f"the reference of {subject.name} raises for the example: {in_a_line(error)}"
        ) from error
    before = tensors_of(example)
    written = {
        path
        for path, after in tensors_of(copies).items()
        if after is not given.get(path)
        or _torch.version_of(after) != versions[path]
        or not torch.equal(bits(before[path]), bits(after))
    }
    for name in set(map(parameter_of, before)):  # Such as a cache's count of its tokens.
        old = dict(leaves(name, example[name]))
        for path, value in leaves(name, copies[name]):
            if isinstance(value, int | float | set) and value != old.get(path):
                written.add(path)
    if not written and not returned:
        raise UsageError(
            f"the reference of {subject.name} returns nothing and writes to no argument, "
            "so there is nothing to compare"
        )
    return written


def _jittered(_: str, tensor: Tensor) -> Tensor:
    if not is_number_type(tensor.dtype) or 0 in tensor.stride():
        return tensor
    return refilled(tensor, torch.ones(tensor.shape, dtype=torch.bool), seed=0)


def _in_dtype(example: Arguments, dtype: torch.dtype) -> dict[str, Any]:
    """Each tensor that has the example's own dtype gets this one."""
    own = dtype_of(example)
    if own == dtype or own not in FLOATS:
        return dict(example)
    return map_tensors(lambda _, t: copy_of(t, dtype=dtype) if t.dtype == own else t, example)


def _has_defaults(generator: InputGenerator) -> bool:
    try:
        generator.generate()
    except TypeError:
        return False
    return True
