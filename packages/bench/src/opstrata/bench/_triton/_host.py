"""Answer what a launcher asks of its GPU, so that it runs unmodified where there is none."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner

from opstrata.bench._triton._patching import Patch, patched
from opstrata.platforms import Platform, use_platform

# Triton's state is the process's, so one thread at a time may pretend.
lock = threading.RLock()

# The most that one block may ask for, from each vendor's table of limits.
_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227}


def gpu_target(platform: Platform) -> Any:
    if platform.is_hip():
        name = next((f for f in platform.features if f.startswith("gfx")), "gfx942")
        return GPUTarget("hip", name, 64)
    major, minor = platform.arch or (9, 0)
    return GPUTarget("cuda", 10 * major + minor, 32)


def shared_memory_limit(platform: Platform) -> int:
    return 1024 * (64 if platform.is_hip() else _SHARED_KIB.get(platform.arch or (9, 0), 99))


def grid_problem(grid: tuple[int, ...], platform: Platform) -> str | None:
    limits = (2**31 - 1,) * 3 if platform.is_hip() else (2**31 - 1, 65535, 65535)
    for axis, (size, limit) in enumerate(zip(grid, limits, strict=False)):
        if size > limit:
            return f"axis {axis} of the grid is {size}, over the limit of {limit}"
    return None


@contextmanager
def pretend(platform: Platform, device: str) -> Iterator[None]:
    """Triton, torch.cuda and opstrata see this GPU, and tensors on `device` seem to be on it."""
    target, processors = gpu_target(platform), platform.multiprocessors or 1
    facts = {
        "max_shared_mem": shared_memory_limit(platform),
        "multiprocessor_count": processors,
        "max_num_regs": 65536,
        "warpSize": target.warp_size,
    }
    stand_in = SimpleNamespace(
        get_current_target=lambda: target,
        # Triton keeps binaries by device, so each target needs a key of its own.
        get_current_device=lambda: f"opstrata {target.arch}",
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        utils=SimpleNamespace(get_device_properties=lambda device=None: facts),
    )
    major, minor = platform.arch or (9, 0)
    properties = SimpleNamespace(
        name=platform.name,
        major=major,
        minor=minor,
        multi_processor_count=processors,
        total_memory=platform.memory_bytes,
        L2_cache_size=platform.l2_bytes,
        warp_size=target.warp_size,
        shared_memory_per_block_optin=facts["max_shared_mem"],
    )
    answers = {
        "device": contextlib.nullcontext(),
        "device_of": contextlib.nullcontext(),
        "current_device": 0,
        "synchronize": None,
        "is_current_stream_capturing": False,
        "get_device_capability": (major, minor),
        "get_device_name": platform.name,
        "get_device_properties": properties,
    }
    patches: list[Patch] = [(torch.cuda, name, _always(value)) for name, value in answers.items()]
    # `reset_active` would try to make a real driver, so the attribute is put back instead.
    patches.append((driver, "_active", stand_in))
    with lock, use_platform(platform), patched(patches), _OnGpu(device):
        yield


def tuning(run_config: Callable[[int, int], bool]) -> Patch:
    """Autotune afresh on each call, where `run_config(index, count)` picks configs to try.

    The first one that ran wins. Trying a config runs it, as on a GPU, which is what shows a
    missing `restore_value`.
    """
    real_run = Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        configs: list[Any] = []
        real_prune, turn = tuner.prune_configs, iter(range(sys.maxsize))

        def prune(arguments: Any) -> Any:
            configs[:] = real_prune(arguments)
            return configs

        def bench(call: Callable[[], Any], **_: Any) -> list[float]:
            if not run_config(next(turn), len(configs)):
                return [float("inf")] * 3
            call()
            return [1.0] * 3

        state = {"cache": {}, "cache_results": False, "do_bench": bench, "prune_configs": prune}
        with patched((tuner, name, value) for name, value in state.items()):
            return real_run(tuner, *args, **kwargs)

    return Autotuner, "run", run


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _OnGpu(TorchFunctionMode):
    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in ("is_cuda", "is_cpu", "is_meta"):
            return attribute == "is_cuda"
        if attribute == "device":
            return torch.device("cuda", 0)
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        kwargs = dict(kwargs or {})
        if "device" in kwargs and func is not torch.device:
            kwargs["device"] = self._here(kwargs["device"])
        if func is torch.Tensor.to:
            args = [self._here(argument) for argument in args]
        return func(*args, **kwargs)

    def _here(self, value: Any) -> Any:
        on_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return self._device if on_gpu or type(value) is int else value
