"""The GPU's memory, as a launch and a graph see it."""

from typing import NamedTuple

from opstrata.emulator._engine.address_space import Allocation


class Block(NamedTuple):
    """One allocation that the GPU can reach.

    Attributes:
        allocation: Its bytes.
        device: The GPU's index, or None for pinned host memory.
        serial: Tells it from a later block at the same address.
        is_pooled: Whether it is in the pool of some CUDA graphs.
    """

    allocation: Allocation
    device: int | None
    serial: int
    is_pooled: bool
