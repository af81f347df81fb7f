"""Record GPU work without running it, as a CUDA graph does.

A graph holds addresses and numbers, not tensors. So a replay sees what is at those addresses now,
keeps the Python scalars that it was captured with, and does not keep its inputs alive.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch

from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._runtime.memory import Block


class Memory(Protocol):
    """What a graph needs in order to know that its memory is still there."""

    def block_at(self, address: int) -> Block | None: ...

    def watch(self, block: Block) -> None:
        """Count this block in `watched_blocks_freed`, once it is freed."""

    def watched_blocks_freed(self) -> int: ...


class _Use(NamedTuple):
    """A block, and the first step that touches it."""

    block: Block
    step: str
    tensor: str | None


def cuda_error(message: str) -> RuntimeError:
    """As torch raises an error of the CUDA runtime."""
    error: RuntimeError = torch.AcceleratorError(f"CUDA error: {message}")
    return error


class Capture:
    """The steps of one graph, from `capture_begin` on."""

    def __init__(self, memory: Memory) -> None:
        self.is_invalidated = False
        self._memory = memory
        self._steps: list[Callable[[], object]] = []
        self._uses: dict[int, _Use] = {}  # By the block's serial.
        self._freed_when_checked = -1

    def invalidated(
        self, reason: str = "operation not permitted when stream is capturing"
    ) -> RuntimeError:
        """Spoil the capture, and give the error of the call that did so."""
        self.is_invalidated = True
        return cuda_error(reason)

    def add(
        self, name: str, run: Callable[[], object], used: Iterable[tuple[str | None, Block]]
    ) -> None:
        """`used` is the memory that `run` touches, with the name to give it once it is freed."""
        if self.is_invalidated:
            raise cuda_error("operation failed due to a previous error during capture")
        self._steps.append(run)
        for tensor, block in used:
            if block.serial not in self._uses:
                self._memory.watch(block)
                self._uses[block.serial] = _Use(block, name, tensor)

    def replay(self, on_stale: Callable[[Hazard], None]) -> None:
        """If memory that a step needs has been freed, `on_stale` is told and the replay ends."""
        for step in self._steps:
            # At each step, since Python may collect a tensor at any time.
            freed = self._memory.watched_blocks_freed()
            if freed != self._freed_when_checked:
                if stale := self._first_stale():
                    on_stale(stale)
                    return
                self._freed_when_checked = freed
            step()

    def _first_stale(self) -> Hazard | None:
        for use in self._uses.values():
            now = self._memory.block_at(use.block.allocation.address)
            if now is None or now.serial != use.block.serial:
                message = (
                    f"the graph was captured with the address of {use.tensor}, which has been "
                    "freed since; keep the tensor, and copy new values into it"
                )
                return Hazard(Kind.STALE_POINTER, message, use.step, tensor=use.tensor)
        return None
