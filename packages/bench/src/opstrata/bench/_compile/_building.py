"""Call each kernel's launcher as the target GPU would, and collect what Triton builds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opstrata.bench import _emulator
from opstrata.bench._cases import first_line, shape_keys
from opstrata.bench._compile._report import Build, CompileReport
from opstrata.bench._compile._traffic import count_traffic
from opstrata.bench._errors import UsageError, unknown
from opstrata.bench._lookup import AnyOp, dtype_name, find_dtype, find_op, shapes_for
from opstrata.bench._verify._api import kernels_of
from opstrata.bench._verify._call import compile_error_text
from opstrata.bench._verify._case import Case
from opstrata.bench._verify._inputs import Inputs, fingerprint
from opstrata.bench._verify._job import Job, Variant
from opstrata.bench._verify._subject import subject_of
from opstrata.bench._verify._tensors import count_elements, map_tensors
from opstrata.core import Kernel
from opstrata.platforms import get_platform, use_platform

_NO_TRITON = "it launches no Triton kernel"


def find_target(name: str) -> str:
    """Also takes "sm90", and the name of a device such as "h100"."""
    key = name.strip().lower().replace("_", "").removesuffix("a")
    for target, device in _emulator.TARGETS.items():
        if key in (target.replace("_", ""), device):
            return target
    raise unknown("target", name, _emulator.TARGETS)


def compile_kernels(
    op: AnyOp | str,
    kernel: str | None = None,
    *,
    targets: Iterable[str] = ("sm_90",),
    shapes: Sequence[Mapping[str, Any]] | None = None,
    dtypes: Sequence[torch.dtype | str] = (),
    traffic: bool = True,
) -> CompileReport:
    """Build the op's kernels, in each format that they claim for these dtypes or for all.

    `shapes` replace sizes of the first benchmark shape. By default the first format is built at
    every benchmark shape, and the others at the first. Bytes are counted once for each build.
    """
    if not _emulator.HAS_TRITON:
        raise UsageError("compiling needs triton, which is not installed")
    op, targets = find_op(op), list(map(find_target, targets))
    subject, keys = subject_of(op), shape_keys([op])
    listed = shapes_for(op, benchmark=True) if shapes is None else []
    for shape in shapes or ():
        own = {key: value for key, value in shape.items() if key in keys}
        listed.append({**next(iter(shapes_for(op, benchmark=True)), {}), **own})
    builds: list[Build] = []
    for each in kernels_of(subject, [] if kernel is None else [kernel]):
        assert each is not None
        job = Job(subject, each, torch.device("meta"), list(map(find_dtype, dtypes)))
        for target in targets:
            builder = _Builder(job, each, target, listed or [{}], traffic)
            builds += builder.builds(every_shape=shapes is not None or bool(dtypes))
    return CompileReport(tuple(builds))


class _Builder:
    def __init__(
        self, job: Job, kernel: Kernel, target: str, shapes: list[dict[str, Any]], traffic: bool
    ) -> None:
        self._job, self._kernel, self._target = job, kernel, target
        self._shapes, self._traffic = shapes, traffic
        self._skipped = Build(job.subject.name, kernel.name, target, "skipped")

    def builds(self, every_shape: bool) -> Iterator[Build]:
        with use_platform(_emulator.TARGETS[self._target]) as platform:
            reason = self._kernel.platform and self._kernel.platform.rejects(platform)
        variants = self._job.variants()
        if reason or not variants:
            yield replace(self._skipped, reason=reason or "it claims no such format")
            return
        seen: set[str] = set()
        for number, variant in enumerate(variants):
            meta, real = (self._inputs(variant, device) for device in ("meta", "cpu"))
            counted: set[tuple[str, ...]] = set()
            for index in range(len(self._shapes) if every_shape or not number else 1):
                arguments = self._arguments(meta, real, meta.standard(index))
                if (identity := fingerprint(arguments)) in seen:
                    continue
                seen.add(identity)
                build = self._build(variant, self._shapes[index], arguments)
                binaries = tuple(launch.binary for launch in build.launches)
                if self._traffic and build.status == "built" and binaries not in counted:
                    counted.add(binaries)
                    traffic = count_traffic(
                        self._kernel,
                        real,
                        index,
                        self._target,
                        lambda case, m=meta, r=real: count_elements(self._arguments(m, r, case)),  # type: ignore[misc]
                    )
                    build = replace(build, traffic=traffic)
                yield build

    def _inputs(self, variant: Variant, device: str) -> Inputs:
        return replace(self._job, device=torch.device(device)).inputs(variant, self._shapes)

    def _arguments(self, meta: Inputs, real: Inputs, case: Case) -> dict[str, Any]:
        """Meta tensors, by way of real ones if the generator needs values."""
        for inputs in (meta, real):
            try:
                made = inputs.make(case)
                break
            except Exception as error:
                if inputs is real or (isinstance(error, ValueError) and "meta" not in str(error)):
                    raise UsageError(
                        f"{meta.subject.name} at {case}: {first_line(error)}"
                    ) from error
        return map_tensors(
            lambda _, t: (
                t if t.is_meta else t.new_empty_strided(t.shape, t.stride(), device="meta")
            ),
            made,
        )

    def _build(self, variant: Variant, shape: dict[str, Any], arguments: dict[str, Any]) -> Build:
        build = replace(
            self._skipped, dtype=dtype_name(variant.dtype), format=variant.label, shape=shape
        )
        with torch.no_grad(), _emulator.cross_compile(self._target) as launches:
            try:
                if (reason := self._kernel.rejects(arguments, get_platform())) is not None:
                    return replace(build, reason=reason)
                self._job.subject.call(self._kernel.function, arguments)
            except Exception as error:
                if not launches and not _passed_through_triton(error) and _needs_data(error):
                    return replace(build, reason=f"it needs real tensors: {first_line(error)}")
                return replace(
                    build,
                    status="failed",
                    reason=compile_error_text(error),
                    launches=tuple(launches),
                )
        problems = [
            f"{launch.name} {launch.over_limit}" for launch in launches if launch.over_limit
        ]
        if not launches:
            return replace(build, reason=_NO_TRITON)
        status = "failed" if problems else "built"
        return replace(
            build, status=status, reason="; ".join(problems) or None, launches=tuple(launches)
        )


def _passed_through_triton(error: Exception) -> bool:
    return type(error).__module__.startswith("triton")


def _needs_data(error: Exception) -> bool:
    return isinstance(error, ImportError) or "meta" in str(error).lower()
