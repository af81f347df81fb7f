"""Answer `torch.cuda.memory_allocated`, `mem_get_info` and their kin."""

import contextlib
import re
from pathlib import Path
from typing import Any

from opstrata.emulator._base import gpus
from opstrata.emulator._device import storages
from opstrata.emulator._device.runtime import runtime


def statistics(device: int) -> dict[str, Any]:
    """The bytes of the live tensors. There is no caching allocator, so nothing more is reserved."""
    sizes = {"current": storages.allocated_bytes[device], "peak": storages.peak_bytes[device]}
    names = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    return {name: {"all": dict(sizes)} for name in names}


def reset_peak(device: int) -> None:
    storages.peak_bytes[device] = storages.allocated_bytes[device]


def free_and_total(device: Any = None) -> tuple[int, int]:
    """No more is free than the host has, so that a test that asks first does not exhaust it."""
    total = gpus.memory_bytes(runtime().platform)
    free = max(total - storages.allocated_bytes[runtime().index_of(device)], 0)
    with contextlib.suppress(OSError):
        if available := re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text()):
            free = min(free, 1024 * int(available[1]))
    return free, total
