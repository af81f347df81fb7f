"""What each GPU architecture can do, and the devices that can be asked for by name."""

import torch

from opstrata.platforms._platform import Platform

_NVIDIA_SINCE = {"bf16": (8, 0), "fp8": (8, 9), "tma": (9, 0), "fp4": (10, 0)}

# AMD's numbers interleave two product lines, so a higher one does not imply a feature.
_AMD_PREFIXES = {
    "bf16": ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"),
    "fp8_fnuz": ("gfx94",),
    "fp8": ("gfx95", "gfx12"),
    "fp4": ("gfx95",),
}


def nvidia_gpu(
    name: str,
    arch: tuple[int, int],
    memory_bytes: int,
    multiprocessors: int | None = None,
    l2_bytes: int | None = None,
) -> Platform:
    return Platform(
        "cuda",
        name,
        arch=arch,
        features={feature for feature, since in _NVIDIA_SINCE.items() if arch >= since},
        memory_bytes=memory_bytes,
        multiprocessors=multiprocessors,
        l2_bytes=l2_bytes,
    )


def amd_gpu(
    name: str,
    target: str,
    memory_bytes: int | None,
    multiprocessors: int,
    l2_bytes: int | None = None,
) -> Platform:
    """`target` is "gfx", the major version, and one hex digit each for minor and stepping."""
    features = {feature for feature, starts in _AMD_PREFIXES.items() if target.startswith(starts)}
    return Platform(
        "hip",
        name,
        arch=(int(target[3:-2]), int(target[-2], 16)),
        features={target, *features},
        memory_bytes=memory_bytes,
        multiprocessors=multiprocessors,
        l2_bytes=l2_bytes,
        fp8_dtype=torch.float8_e4m3fnuz if "fp8_fnuz" in features else torch.float8_e4m3fn,
    )


_MIB, _GIB = 2**20, 2**30

# The SXM and OAM parts, with their nominal memory and the L2 size that their drivers report.
NAMED = {
    "a100": nvidia_gpu("NVIDIA A100", (8, 0), 80 * _GIB, 108, 40 * _MIB),
    "h100": nvidia_gpu("NVIDIA H100", (9, 0), 80 * _GIB, 132, 50 * _MIB),
    "h200": nvidia_gpu("NVIDIA H200", (9, 0), 141 * _GIB, 132, 60 * _MIB),
    "b200": nvidia_gpu("NVIDIA B200", (10, 0), 180 * _GIB, 148, 126 * _MIB),
    # That is the L2 of one of its eight dies.
    "mi300x": amd_gpu("AMD Instinct MI300X", "gfx942", 192 * _GIB, 304, 4 * _MIB),
}
