"""Call each kernel's launcher as the target GPU would, and collect what Triton builds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opstrata.emulator.internal import (
    TARGETS,
    NeedsValues,
    cross_compile,
    estimating,
    has_estimates,
    view_on_gpu,
)
from opstrata.harness.calls.case import shape_keys
from opstrata.harness.errors import UsageError, first_line, unknown
from opstrata.harness.lookup import shapes_for
from opstrata.harness.nesting import map_tensors
from opstrata.harness.tensors import count_elements, fingerprint
from opstrata.harness.text import dtype_name
from opstrata.platforms import get_platform, use_platform
from opstrata.platforms.internal import NAMED
from opstrata.verify._checks.target import Target
from opstrata.verify._compile.report import Build, CompileReport
from opstrata.verify._compile.traffic import count_traffic
from opstrata.verify._emulator import GPU, HAS_TRITON
from opstrata.verify._inputs.case import Case
from opstrata.verify._inputs.maker import CallMaker
from opstrata.verify._lending import Lending, on_device
from opstrata.verify._running.job import Job, Variant
from opstrata.verify._running.setup import Setup
from opstrata.verify._triton import compile_error_text

Shape = Mapping[str, Any]

_CPU = torch.device("cpu")


def find_target(name: str) -> str:
    """Also takes "sm90", and the name of a device such as "h100"."""
    key = name.strip().lower().replace("_", "").removesuffix("a")
    for target, device in TARGETS.items():
        if key in (target.replace("_", ""), device):
            return target
    raise unknown("target", name, TARGETS)


def compile_job(
    job: Job,
    targets: Sequence[str],
    shapes: Sequence[Shape] | None = None,
    traffic: bool = True,
    estimates: bool = True,
) -> CompileReport:
    """Build a kernel in each format that it claims for the job's dtypes, or for all.

    Args:
        job: The kernel, and its example if it has no generator.
        targets: Keys of TARGETS.
        shapes: Each replaces sizes of the example, or of the first benchmark shape. By default the
            first format is built at every benchmark shape, and the others at the first.
        traffic: Whether to count the bytes that each build moves.
        estimates: Whether to estimate each build's time, on the targets that have estimates.
    """
    if not HAS_TRITON:
        raise UsageError("compiling needs triton, which is not installed")
    job = replace(job, device=_CPU)
    setup, keys = Setup(job), keys_of(job)
    op = job.subject.op
    usual = [keys] if op is None or job.example is not None else shapes_for(op, benchmark=True)
    if shapes is not None:
        first = next(iter(usual), {})
        usual = [{**first, **{k: v for k, v in shape.items() if k in keys}} for shape in shapes]
    builds: list[Build] = []
    for target in targets:
        builder = _Builder(job, setup, target, usual or [{}], traffic, estimates)
        builds += builder.builds(every_shape=shapes is not None or bool(job.dtypes))
    return CompileReport(tuple(builds))


def keys_of(job: Job) -> dict[str, Any]:
    """The sizes that a shape may set, each with an example of its values."""
    if job.example is None and job.subject.op is not None:
        return shape_keys([job.subject.op])
    job = replace(job, device=_CPU, dtypes=())
    return dict(Setup(job).maker(job.variants()[0]).shapes[0])


class _Builder:
    """Builds one kernel for one target."""

    def __init__(
        self,
        job: Job,
        setup: Setup,
        target: str,
        shapes: list[dict[str, Any]],
        traffic: bool,
        estimates: bool,
    ) -> None:
        self._job, self._setup, self._target = job, setup, target
        self._shapes, self._counts_traffic = shapes, traffic
        self._estimates = estimates and has_estimates(NAMED[TARGETS[target]])
        self._launcher = Target(setup.subject, job.kernel, _CPU)
        self._skipped = Build(job.subject.name, job.kernel_name, target, "skipped")

    def builds(self, every_shape: bool) -> Iterator[Build]:
        if reason := self._excluded():
            yield replace(self._skipped, reason=reason, is_excluded=True)
            return
        variants = self._job.variants()
        if not variants:
            yield replace(self._skipped, reason="it claims no such format")
            return
        seen: set[str] = set()
        for number, variant in enumerate(variants):
            calls = _MetaCallMaker(
                *(self._setup.maker(variant, self._shapes, d) for d in ("meta", "cpu"))
            )
            counted: set[tuple[str, ...]] = set()
            shape_count = len(self._shapes) if every_shape or number == 0 else 1
            for index in range(shape_count):
                arguments = calls.on_meta(calls.real.standard(index))
                if fingerprint(arguments) in seen:
                    continue
                seen.add(fingerprint(arguments))
                build = self._build(variant, self._shapes[index], arguments)
                binaries = tuple(launch.binary for launch in build.launches)
                if self._counts_traffic and build.status == "built" and binaries not in counted:
                    counted.add(binaries)
                    traffic = count_traffic(
                        self._launcher, calls.real, index, self._target, calls.elements
                    )
                    build = replace(build, traffic=traffic)
                if self._estimates and build.status == "built":
                    build = self._with_estimate(build, variant, index)
                yield build

    def _with_estimate(self, build: Build, variant: Variant, index: int) -> Build:
        """At the build's own shape, with the generator's own indices and lengths."""
        try:
            with torch.no_grad(), estimating(NAMED[TARGETS[self._target]]) as gpu:
                maker = self._setup.maker(variant, self._shapes, str(GPU))
                made = gpu.made(lambda: map_tensors(_to_gpu, maker.make(maker.standard(index))))
                with Lending():
                    cost = gpu.estimate(lambda: self._launcher.run(on_device(made, GPU)))
        except Exception as error:  # The build stands without it.
            return replace(build, why_no_estimate=first_line(error))
        return replace(build, estimate=cost)

    def _excluded(self) -> str | None:
        kernel = self._job.kernel
        if kernel is None or kernel.platform is None:
            return None
        with use_platform(TARGETS[self._target]) as platform:
            return kernel.platform.rejects(platform)

    def _build(self, variant: Variant, shape: dict[str, Any], arguments: dict[str, Any]) -> Build:
        kernel = self._job.kernel
        build = replace(
            self._skipped, dtype=dtype_name(variant.dtype), format=variant.label, shape=shape
        )
        with torch.no_grad(), cross_compile(self._target) as launches:
            try:
                arguments = on_device(map_tensors(_empty_on_gpu, arguments), GPU)
                if kernel is not None and (reason := kernel.rejects(arguments, get_platform())):
                    return replace(build, reason=reason)
                with Lending():
                    self._launcher.run(arguments)
            except Exception as error:
                if not launches and isinstance(error, NeedsValues | ImportError):
                    return replace(build, reason=f"it needs real tensors: {first_line(error)}")
                reason = compile_error_text(error)
                return replace(build, status="failed", reason=reason, launches=tuple(launches))
        if not launches:
            return replace(build, reason="it launches no Triton kernel")
        problems = [f"{each.name} {each.over_limit}" for each in launches if each.over_limit]
        status = "failed" if problems else "built"
        return replace(
            build, status=status, reason="; ".join(problems) or None, launches=tuple(launches)
        )


def _to_gpu(path: str, tensor: torch.Tensor) -> torch.Tensor:
    return view_on_gpu(tensor, 0) if tensor.is_cpu else tensor


def _empty_on_gpu(path: str, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=GPU)


class _MetaCallMaker:
    """Makes calls of meta tensors, by way of real ones if the generator needs values."""

    def __init__(self, meta: CallMaker, real: CallMaker) -> None:
        self._meta, self.real = meta, real

    def on_meta(self, case: Case) -> dict[str, Any]:
        try:
            made = self._made(case)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{self.real.subject.name} at {case}: {first_line(error)}") from error
        return map_tensors(
            lambda _, t: t.new_empty_strided(t.shape, t.stride(), device="meta"), made
        )

    def elements(self, case: Case) -> int:
        return count_elements(self.on_meta(case))

    def _made(self, case: Case) -> dict[str, Any]:
        try:
            return self._meta.make(case)
        except Exception:
            return self.real.make(case)
