"""The hardware and the versions, as each saved file names them."""

import platform
from importlib import metadata
from typing import Any

import torch

from opstrata.platforms import get_platform
from opstrata.platforms.internal import detect


def hardware(device: torch.device | str | None = None) -> dict[str, Any]:
    facts = get_platform(device)
    return {
        "kind": facts.kind,
        "name": f"emulated {facts.name}"
        if detect.gpus_are_emulated and facts.kind != "cpu"
        else facts.name,
        "arch": facts.arch if not isinstance(facts.arch, tuple) else list(facts.arch),
        "features": sorted(facts.features),
        "memory_bytes": facts.memory_bytes,
        "multiprocessors": facts.multiprocessors,
        "l2_bytes": facts.l2_bytes,
        "threads": torch.get_num_threads(),
    }


def versions() -> dict[str, str | None]:
    """None for a package that is absent, or that runs from a checkout."""

    def installed(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {
        "opstrata": installed("opstrata-harness"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed("triton"),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }
