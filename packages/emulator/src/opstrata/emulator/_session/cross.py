"""Build what a launcher would run on a GPU that is not here, and run none of it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opstrata.emulator._analysis.assembly import usage
from opstrata.emulator._analysis.limits import exceeded_limit
from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import patched
from opstrata.emulator._runtime.session import EmulatedGpu, Session
from opstrata.emulator._session.installation import running, turn
from opstrata.emulator._torch.runtime import NativeRuntime
from opstrata.emulator._triton.backend import real_compiler
from opstrata.emulator._triton.package import triton_named
from opstrata.platforms import Platform, use_platform

TARGETS = {"sm_80": "a100", "sm_90": "h100", "sm_100": "b200", "gfx942": "mi300x"}


@dataclass(frozen=True)
class BuiltLaunch:
    """One Triton function, as it was built for one call."""

    name: str
    grid: tuple[int, ...]
    warps: int
    registers: int  # For each thread; on AMD, vector registers.
    spill_bytes: int
    shared_bytes: int
    loads: dict[int, int]  # How many global load instructions have each width in bits.
    tensor_cores: tuple[str, ...]  # Of "mma", "wgmma", "tcgen05.mma" and "mfma".
    over_limit: str | None
    binary: str  # A hash, which two launches share if neither recompiled.
    warnings: tuple[str, ...] = ()  # ptxas' own, about speed.
    prefetched: int = 0  # On NVIDIA, the groups of loads that stay in flight while it computes.
    resident: int = 0  # How many of its programs fit on one multiprocessor at a time.
    fill: float = 0.0  # The share of the multiprocessors that the grid gives a program.

    @property
    def load_bits(self) -> int:
        """The width of the loads that carry the most bytes, or 0 if there are none."""
        return max(self.loads, key=lambda bits: bits * self.loads[bits], default=0)


@contextmanager
def cross_compile(target: str) -> Iterator[list[BuiltLaunch]]:
    """Within the block, each Triton launch is built for `target` and listed, and does not run.

    The block has that GPU, whose tensors hold no values and take no memory: an op that needs some
    raises NeedsValues. Each config of an autotuner that fits is listed.
    """
    triton = triton_named("triton")
    function, tuner = triton.jit.JITFunction, triton.autotuner.Autotuner
    launches: list[BuiltLaunch] = []
    is_trial = False

    def try_config(call: Any, **_: Any) -> list[float]:
        nonlocal is_trial
        is_trial = True
        call()
        return [1.0] * 3

    def build(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        nonlocal is_trial
        was_trial, is_trial = is_trial, False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # Not about this kernel.
            binary = real_run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if callable(grid):
            defaults = {p.name: p.default for p in kernel.params if p.has_default}
            grid = grid({**defaults, **dict(zip(kernel.arg_names, args, strict=False)), **kwargs})
        if warmup:
            return binary
        launch = _describe(binary, tuple(map(int, grid)), platform)
        if was_trial and launch.over_limit:  # The autotuner passes over this one.
            raise triton.errors.OutOfResources(0, 0, launch.over_limit)
        if launch not in launches:
            launches.append(launch)
        return binary

    def tune_afresh(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
        autotuner.cache.clear()
        return real_tune(autotuner, *args, **kwargs)

    with turn, use_platform(TARGETS[target]) as platform:
        session = Session(EmulatedGpu(platform), NativeRuntime(platform, skips_work=True))
        with running(session), real_compiler():
            real_run, real_tune = function.run, tuner.run
            patches = [(function, "run", build), (tuner, "run", tune_afresh)]
            with patched([*patches, (tuner, "do_bench", staticmethod(try_config))]):
                yield launches


def _describe(binary: Any, grid: tuple[int, ...], platform: Platform) -> BuiltLaunch:
    used, limit = usage(binary), exceeded_limit(binary, platform)
    warps, shared = binary.metadata.num_warps, binary.metadata.shared
    return BuiltLaunch(
        name=binary.name,
        grid=grid,
        warps=warps,
        registers=used.registers,
        spill_bytes=used.spill_bytes,
        shared_bytes=shared,
        loads=used.loads,
        tensor_cores=used.tensor_cores,
        over_limit=str(limit) if limit else gpus.grid_problem(grid, platform),
        binary=binary.hash,
        warnings=used.warnings,
        prefetched=used.prefetched,
        resident=gpus.programs_per_multiprocessor(platform, warps, used.registers, shared),
        fill=min(math.prod(grid) / gpus.multiprocessors(platform), 1.0),
    )
