"""The AMD GPUs that HIP will show, read from the kernel driver's files without starting HIP."""

import contextlib
import os
import sys
from pathlib import Path

from opstrata.platforms._detection.visibility import visible_indices
from opstrata.platforms._gpus import amd_gpu
from opstrata.platforms._platform import Platform

# ROCr filters first. HIP then picks from what is left, by the first of its variables that is set.
# AMD's manual lists GPU_DEVICE_ORDINAL too, but its runtime reads that only for OpenCL.
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
VARIABLES = ("ROCR_VISIBLE_DEVICES", *_HIP_VARIABLES)

_ROOT = Path("/")


def visible_gpus() -> list[Platform]:
    """In HIP's order. Empty where there is no driver."""
    hip = next((os.environ[name] for name in _HIP_VARIABLES if name in os.environ), None)
    if sys.platform == "win32" or (_ROOT / "dev/dxg").exists():
        # Windows and WSL have no such files, so only the kind is known until HIP starts.
        return [] if hip in ("", "-1") else [Platform("hip")]
    gpus = _installed()
    for value in (os.environ.get("ROCR_VISIBLE_DEVICES"), hip):
        indices = visible_indices(value, [uuid for uuid, _ in gpus])
        gpus = [gpus[index] for index in dict.fromkeys(indices)]
    return [gpu for _, gpu in gpus]


def _installed() -> list[tuple[str, Platform]]:
    nodes = (_ROOT / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    gpus = []
    for node in sorted(nodes, key=lambda node: int(node.name)):
        facts = _properties(node)
        render = f"renderD{facts.get('drm_render_minor')}"
        # CPUs are nodes too, and a container lists the host's GPUs that it may not open.
        version = facts.get("gfx_target_version")
        if not version or not os.access(_ROOT / "dev/dri" / render, os.R_OK | os.W_OK):
            continue
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        name = _read(_ROOT / "sys/class/drm" / render / "device/product_name") or f"AMD {target}"
        memory = _properties(node / "mem_banks/0").get("size_in_bytes")
        gpu = amd_gpu(name, target, memory, facts["simd_count"] // facts["simd_per_cu"])
        gpus.append((f"GPU-{facts.get('unique_id', 0):016x}", gpu))
    return gpus


def _properties(folder: Path) -> dict[str, int]:
    lines = (line.partition(" ") for line in _read(folder / "properties").splitlines())
    return {key: int(value) for key, _, value in lines if value.isdigit()}


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
