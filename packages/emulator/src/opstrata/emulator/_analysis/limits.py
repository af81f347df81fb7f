"""Whether a binary fits the GPU."""

from typing import Any, NamedTuple

from opstrata.emulator._analysis.assembly import usage
from opstrata.emulator._base import gpus
from opstrata.platforms import Platform

_TENSOR_MEMORY_COLUMNS = 512


class Limit(NamedTuple):
    """How much of a resource a kernel needs, and the most that there is."""

    resource: str
    unit: str
    needed: int
    most: int

    def __str__(self) -> str:
        return f"needs {self.needed} {self.unit}{self.resource}, over the limit of {self.most}"


class OnChip(NamedTuple):
    """What one program takes of a multiprocessor's memories."""

    shared_bytes: int
    tensor_columns: int


def exceeded_on_chip(needed: OnChip, platform: Platform) -> Limit | None:
    limits = [
        Limit(
            "shared memory", "bytes of ", needed.shared_bytes, gpus.shared_memory_bytes(platform)
        ),
        Limit("tensor memory", "columns of ", needed.tensor_columns, _TENSOR_MEMORY_COLUMNS),
    ]
    return _first_exceeded(limits)


def exceeded_limit(binary: Any, platform: Platform) -> Limit | None:
    facts = binary.metadata
    threads = facts.num_warps * facts.target.warp_size
    registers = threads * usage(binary).registers
    limits = [
        Limit("threads", "", threads, gpus.MOST_THREADS),
        Limit("registers", "", registers, 2**17 if platform.is_hip() else 2**16),
    ]
    needed = OnChip(facts.shared, getattr(facts, "tmem_size", 0) or 0)
    return exceeded_on_chip(needed, platform) or _first_exceeded(limits)


def _first_exceeded(limits: list[Limit]) -> Limit | None:
    return next((limit for limit in limits if limit.needed > limit.most), None)
