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


def exceeded_limit(binary: Any, platform: Platform) -> Limit | None:
    facts = binary.metadata
    threads = facts.num_warps * facts.target.warp_size
    registers = threads * usage(binary).registers
    columns = getattr(facts, "tmem_size", 0) or 0
    limits = [
        Limit("shared memory", "bytes of ", facts.shared, gpus.shared_memory_bytes(platform)),
        Limit("threads", "", threads, gpus.MOST_THREADS),
        Limit("registers", "", registers, 2**17 if platform.is_hip() else 2**16),
        Limit("tensor memory", "columns of ", columns, _TENSOR_MEMORY_COLUMNS),
    ]
    return next((limit for limit in limits if limit.needed > limit.most), None)
