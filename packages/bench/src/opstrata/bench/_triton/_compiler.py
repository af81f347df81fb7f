"""Build what a launcher would run on a GPU that is not here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from opstrata.bench._triton import _host
from opstrata.bench._triton._assembly import usage
from opstrata.bench._triton._patching import patched
from opstrata.bench._triton._records import TARGETS, Launch
from opstrata.platforms import Platform, use_platform

_TENSOR_MEMORY_COLUMNS = 512


@contextmanager
def cross_compile(target: str) -> Iterator[list[Launch]]:
    """Within the block, each Triton launch is built for `target` and listed, and does not run.

    Call the launcher with meta tensors. Each config of an autotuner that fits is listed.
    """
    launches: list[Launch] = []
    real_run = JITFunction.run
    trying = False

    def try_config(index: int, count: int) -> bool:
        nonlocal trying
        trying = True
        return True

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        nonlocal trying
        tried, trying = trying, False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # Not about this kernel.
            binary = real_run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if callable(grid):
            defaults = {p.name: p.default for p in kernel.params if p.has_default}
            grid = grid({**defaults, **dict(zip(kernel.arg_names, args, strict=False)), **kwargs})
        launch = _describe(binary, tuple(map(int, grid)), platform)
        if tried and launch.over_limit:
            raise OutOfResources(0, 0, launch.over_limit)  # The autotuner passes over this one.
        if not warmup and launch not in launches:
            launches.append(launch)
        return binary

    patches = [(JITFunction, "run", run), _host.tuning(try_config)]
    with use_platform(TARGETS[target]) as platform, _host.pretend(platform, "meta"):  # noqa: SIM117
        with patched(patches):
            yield launches


def _describe(binary: Any, grid: tuple[int, ...], platform: Platform) -> Launch:
    facts, used = binary.metadata, usage(binary)
    threads = facts.num_warps * facts.target.warp_size
    needs = {
        "bytes of shared memory": (facts.shared, _host.shared_memory_limit(platform)),
        "threads": (threads, 1024),
        "registers": (threads * used.registers, 2**17 if platform.is_hip() else 2**16),
        "columns of tensor memory": (getattr(facts, "tmem_size", 0) or 0, _TENSOR_MEMORY_COLUMNS),
    }
    problems = [
        f"needs {needed} {what}, over the limit of {limit}"
        for what, (needed, limit) in needs.items()
        if needed > limit
    ]
    return Launch(
        name=binary.name,
        grid=grid,
        warps=facts.num_warps,
        registers=used.registers,
        spill_bytes=used.spill_bytes,
        shared_bytes=facts.shared,
        loads=used.loads,
        tensor_cores=used.tensor_cores,
        over_limit=problems[0] if problems else _host.grid_problem(grid, platform),
        binary=binary.hash,
    )
