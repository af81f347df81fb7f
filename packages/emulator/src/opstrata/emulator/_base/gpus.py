"""The facts and the limits of the emulated GPU, from each vendor's tables."""

import math
from dataclasses import dataclass, replace

from opstrata.platforms import Platform

MOST_THREADS = 1024  # In one program.
_MOST_ON_LATER_AXES = 65535  # Of a grid, on NVIDIA.
_MOST_WARPS = {(8, 6): 48, (8, 9): 48}  # On one multiprocessor, where that is not 64.
_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227}


@dataclass(frozen=True)
class Card:
    """What the driver says of a GPU. The clocks are the highest, and the bus is the memory's."""

    name: str
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int


# By the name of the platform.
_CARDS = {
    "NVIDIA A100": Card("NVIDIA A100-SXM4-80GB", 1410, 1593, 5120),
    "NVIDIA H100": Card("NVIDIA H100 80GB HBM3", 1980, 2619, 5120),
    "NVIDIA H200": Card("NVIDIA H200", 1980, 3201, 6016),
    "NVIDIA B200": Card("NVIDIA B200", 1965, 3996, 7680),
    "AMD Instinct MI300X": Card("AMD Instinct MI300X", 2100, 1300, 8192),
}


def card(platform: Platform) -> Card:
    """A GPU that is not in the table keeps its name, and has an H100's clocks."""
    for known in _CARDS.values():
        if known.name == platform.name:
            return known
    return _CARDS.get(platform.name) or replace(_CARDS["NVIDIA H100"], name=platform.name)


def capability(platform: Platform) -> tuple[int, int]:
    return platform.arch or ((9, 4) if platform.is_hip() else (9, 0))


def triton_arch(platform: Platform) -> int | str:
    """90 for an H100, and "gfx942" for an MI300X."""
    major, minor = capability(platform)
    if not platform.is_hip():
        return 10 * major + minor
    named = (feature for feature in platform.features if feature.startswith("gfx"))
    return next(named, "gfx942" if (major, minor) == (9, 4) else f"gfx{major}{minor:x}0")


def warp_size(platform: Platform) -> int:
    return 64 if platform.is_hip() and capability(platform) < (10, 0) else 32


def multiprocessors(platform: Platform) -> int:
    return platform.multiprocessors or 128


def memory_bytes(platform: Platform) -> int:
    return platform.memory_bytes or 80 * 2**30


def shared_memory_bytes(platform: Platform) -> int:
    """The most that one program may ask for."""
    return 1024 * (64 if platform.is_hip() else _SHARED_KIB.get(capability(platform), 99))


def resident_programs(platform: Platform, warps: int) -> int:
    """The most that can run at once. Registers and shared memory can only make it fewer."""
    return multiprocessors(platform) * max(min(2048 // (warps * warp_size(platform)), 32), 1)


def programs_per_multiprocessor(platform: Platform, warps: int, registers: int, shared: int) -> int:
    """How many programs fit on one, with so many registers a thread and bytes of shared memory."""
    registers = 8 * max(math.ceil(registers / 8), 1)  # They are given out in eights.
    # Each has four schedulers, and on both vendors' GPUs each of those has 512 registers a lane.
    most_warps = 32 if platform.is_hip() else _MOST_WARPS.get(capability(platform), 64)
    fitting = [min(4 * (512 // registers), most_warps) // warps, 32]
    if shared:
        reserved = 0 if platform.is_hip() else 1024  # For each program, by CUDA itself.
        fitting.append((shared_memory_bytes(platform) + reserved) // (shared + reserved))
    return min(fitting)


def grid_problem(grid: tuple[int, ...], platform: Platform) -> str | None:
    """Why the GPU would refuse this grid, if it would."""
    if max(grid) <= _MOST_ON_LATER_AXES or math.prod(grid) == 0:
        return None
    later = 2**31 - 1 if platform.is_hip() else _MOST_ON_LATER_AXES
    limits = 2**31 - 1, later, later
    for axis, (size, limit) in enumerate(zip(grid, limits, strict=False)):
        if size > limit:
            return f"axis {axis} of the grid is {size}, over the limit of {limit}"
    return None
