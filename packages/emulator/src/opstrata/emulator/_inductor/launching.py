"""Have Inductor build and launch its Triton kernels through Triton, in this process."""

from collections.abc import Callable
from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._torch.cuda import while_emulating
from opstrata.emulator._triton.compiled import without_real_build
from opstrata.emulator._triton.driver import run_once


def allocation_patches() -> list[Patch]:
    """Generated code makes its buffers with a binding that goes straight to CUDA's allocator."""

    def empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    return [while_emulating(torch._C._dynamo.guards, "_empty_strided_cuda", empty_strided)]


def worker_patches(async_compile: Any) -> list[Patch]:
    """An emulated build takes milliseconds, and a worker could not send one back."""
    return [while_emulating(async_compile, "get_compile_threads", lambda: 1)]


def driver_patches(triton_helpers: Any) -> list[Patch]:
    """It would put a real driver in place of the emulator's."""
    return [while_emulating(triton_helpers, "set_driver_to_gpu", lambda: None)]


def launcher_patches(heuristics: Any) -> list[Patch]:
    make_launcher = heuristics.TritonCompileResult.make_launcher

    def make_emulated_launcher(result: Any) -> Any:
        session = current_session()
        if session is not None and session.compiles:
            result.kernel.require_fit(session.gpu.platform)
            return make_launcher(result)
        with without_real_build():
            return make_launcher(result)

    return [
        (heuristics.TritonCompileResult, "make_launcher", make_emulated_launcher),
        (heuristics.StaticTritonCompileResult, "can_statically_launch", staticmethod(_no)),
        # It adds configs by the count of registers, which only the real compiler knows.
        (heuristics.CachingAutotuner, "_dynamic_scale_rblock", _no),
    ]


def benchmark_patches(benchmarking: Any) -> list[Patch]:
    """Each candidate runs once and is checked. With equal times, the first is chosen."""

    def benchmark(call: Callable[[], object], *args: Any, **options: Any) -> Any:
        return run_once(call, options.get("quantiles"))

    names = ("benchmark_gpu", "benchmark_gpu_with_cuda_graph")
    return [(benchmarking.benchmarker, name, benchmark) for name in names]


def _no(*args: Any, **kwargs: Any) -> None:
    return None
