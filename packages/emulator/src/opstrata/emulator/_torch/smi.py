"""Put an `nvidia-smi` on the path that answers for the emulated GPUs."""

import hashlib
import json
import os
import shlex
import sys
from pathlib import Path

from opstrata.emulator._base.cache import cache_folder, ensure_file
from opstrata.emulator._torch.properties import CUDA_VERSION, DRIVER_VERSION, properties
from opstrata.platforms import Platform

_PROGRAM = Path(__file__).with_name("smi_program.py")


def path_with_smi(platform: Platform, device_count: int) -> str:
    """The new value of PATH."""
    facts = json.dumps([_facts(platform, index) for index in range(device_count)])
    # Isolated and with no site packages, so that it starts in milliseconds and emulates nothing.
    command = shlex.join([sys.executable, "-I", "-S", str(_PROGRAM), facts])
    script = f'#!/bin/sh\nexec {command} "$@"\n'
    folder = cache_folder("smi") / hashlib.sha256(script.encode()).hexdigest()[:20]
    ensure_file(folder / "nvidia-smi", os.fsencode(script), 0o755)
    return os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])


def _facts(platform: Platform, index: int) -> dict[str, str]:
    """By the names of `--query-gpu`. It is another process, and so sees an idle GPU."""
    gpu = properties(platform, index)
    memory = f"{gpu.total_memory >> 20} MiB"
    clock, memory_clock = f"{gpu.clock_rate // 1000} MHz", f"{gpu.memory_clock_rate // 1000} MHz"
    return {
        "index": str(index),
        "name": gpu.name,
        "uuid": f"GPU-{gpu.uuid}",
        "pci.bus_id": f"00000000:{gpu.pci_bus_id:02X}:00.0",
        "driver_version": DRIVER_VERSION,
        "cuda_version": CUDA_VERSION,
        "compute_cap": f"{gpu.major}.{gpu.minor}",
        "memory.total": memory,
        "memory.free": memory,
        "memory.used": "0 MiB",
        "utilization.gpu": "0 %",
        "clocks.max.sm": clock,
        "clocks.max.graphics": clock,
        "clocks.max.memory": memory_clock,
        "clocks.current.sm": clock,
        "clocks.current.graphics": clock,
        "clocks.current.memory": memory_clock,
    }
