"""The stand-in for Triton's GPU driver."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opstrata.emulator._base import gpus
from opstrata.emulator._runtime.session import Session, current_session, unsupported
from opstrata.emulator._triton.package import Triton


def run_once(call: Callable[[], object], quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    """An autotuner's benchmark. Each config runs and is checked, and with equal times the first
    one wins. During an estimate each is estimated, and the fastest wins."""
    if (estimation := _session().estimation) is not None:
        milliseconds = sum(step.us for step in estimation.try_out(call)) / 1000
        return milliseconds if quantiles is None else [milliseconds] * len(quantiles)
    call()
    if (runtime := _session().runtime) is not None:
        runtime.synchronize(runtime.current_device)  # As timing would, which a capture refuses.
    return 1.0 if quantiles is None else [1.0] * len(quantiles)


def _session() -> Session:
    session = current_session()
    if session is None:
        raise RuntimeError("this Triton driver belongs to an emulate() block that has ended")
    return session


class Driver:
    """Answers for whichever session is current. It is its own `utils`."""

    def __init__(self, triton: Triton) -> None:
        self._triton = triton
        self.utils = self

    def __getattr__(self, name: str) -> Any:
        if name in ("launcher_cls", "load_binary", "launch", "fill_tma_descriptor"):
            raise unsupported(
                "the emulator cannot launch a binary that Triton did not build for it"
            )
        raise AttributeError(name)

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return self._triton.target(_session().gpu.platform)

    def get_current_device(self) -> int:
        runtime = _session().runtime
        return 0 if runtime is None else runtime.current_device

    def set_current_device(self, device: int) -> None:
        torch.cuda.set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        runtime = _session().runtime
        return 0 if runtime is None else runtime.current_stream(device)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return gpus.capability(_session().gpu.platform)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", self.get_current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return run_once

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, dtype=torch.int32, device="cuda")

    def clear_cache(self, cache: torch.Tensor) -> None:
        """There is no L2 to clear."""

    def set_printf_fifo_size(self, size: int) -> None:
        """Nothing that a kernel prints is dropped."""

    def get_device_properties(self, device: int | None = None) -> dict[str, Any]:
        platform = _session().gpu.platform
        card = gpus.card(platform)
        return {
            "arch": str(gpus.triton_arch(platform)),
            "mem_bus_width": card.bus_bits,
            "mem_clock_rate": 1000 * card.memory_clock_mhz,
            "sm_clock_rate": 1000 * card.clock_mhz,
            "max_shared_mem": gpus.shared_memory_bytes(platform),
            "max_num_regs": 65536,
            "max_threads_per_sm": 2048,
            "multiprocessor_count": gpus.multiprocessors(platform),
            "warpSize": gpus.warp_size(platform),
        }
