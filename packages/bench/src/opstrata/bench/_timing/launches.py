"""What it costs the host to launch the catalogue's Triton kernels, short of the driver's last step.

It needs no GPU: Triton is given a driver that launches nothing, and binaries that hold nothing.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from opstrata import kernels
from opstrata.bench._timing.interleaved import require_idle, sampler, undisturbed_rounds
from opstrata.core import Op
from opstrata.platforms import use_platform
from opstrata.signatures import get_input_generator, get_standard_shapes

_DEVICE = -1  # No GPU's, so Triton's caches for the real ones stay as they are.


@dataclass(frozen=True)
class LaunchCost:
    """One op's whole call, with its checks, selection and allocations.

    Attributes:
        op: Its name.
        launches: How many it makes.
        nanoseconds: For the whole call.
        ratio: For each launch, over `bare_launch`. It is the median over interleaved rounds.
    """

    op: str
    launches: int
    nanoseconds: float
    ratio: float


@triton.jit  # type: ignore[untyped-decorator]
def _copy_kernel(x, out, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, mask=index < count), mask=index < count)


def bare_launch(x: Tensor) -> Tensor:
    """The least that a launcher can do by Triton's own route."""
    out = torch.empty_like(x)
    _copy_kernel[(1,)](x, out, 64, 64)
    return out


def measure_launches() -> list[LaunchCost]:
    """For each op of the catalogue, at its first standard shape in bfloat16."""
    ops = [each for each in vars(kernels).values() if isinstance(each, Op)]
    bare = partial(bare_launch, torch.empty(64, dtype=torch.bfloat16, device="cpu"))
    costs = []
    with use_platform("h100"), _launching_nothing(), torch.no_grad():
        for op in sorted(ops, key=lambda each: each.name):
            namespace, name = op.name.split("::")
            inputs = get_input_generator(namespace, name, torch.bfloat16, {}, device="cpu")
            arguments = op.bind(**inputs.generate(**get_standard_shapes(namespace, name)[0]))
            call = partial(op, *arguments.values())
            with op.use("triton"):
                for _ in range(3):  # To build, to learn the driver, and to record.
                    call()
                    bare()
                launches = _count_launches(call)
                samplers = [sampler([each], nullcontext) for each in (call, bare)]
                (own, base), was_busy = undisturbed_rounds(samplers)
            require_idle(was_busy)
            ratio = statistics.median(a / b for a, b in zip(own, base, strict=True)) / launches
            costs.append(LaunchCost(name, launches, 1e3 * statistics.median(own), ratio))
    return costs


def _count_launches(call: Callable[[], object]) -> int:
    seen: list[object] = []
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(seen.append)
    try:
        call()
    finally:
        hooks.remove(seen.append)
    return len(seen)


class _Driver:
    """Stands in for Triton's driver, as an H100 that is not there."""

    def get_current_device(self) -> int:
        return _DEVICE

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 90, 32)


class _EmptyBinary(CompiledKernel):  # type: ignore[misc]
    """A compiled kernel with no code, whose launch only runs Triton's hooks."""

    def __init__(self, name: str) -> None:
        self.name, self.src, self.module, self.function, self.packed_metadata = name, None, 1, 1, ()
        self._run = _launch_nothing

    def __del__(self) -> None:
        """There is nothing to unload."""


def _launch_nothing(*args: Any) -> None:
    metadata, enter_hook = args[6:8]
    if enter_hook.calls:
        enter_hook(metadata)


def _build_nothing(*, key: str, fn: Any, **_: Any) -> bool:
    fn.jit_function.device_caches[_DEVICE][0][key] = _EmptyBinary(fn.name)
    return True  # Triton then skips the build, and this one launch.


@contextmanager
def _launching_nothing() -> Iterator[None]:
    drivers, settings = triton.runtime.driver, triton.knobs.runtime
    driver, hook = drivers._active, settings.jit_cache_hook  # `active` would start a real one.
    drivers.set_active(_Driver())
    settings.jit_cache_hook = _build_nothing
    try:
        yield
    finally:
        drivers.set_active(driver)
        settings.jit_cache_hook = hook
