"""What the layers below torch need of the device."""

from typing import TYPE_CHECKING, Protocol

from opstrata.emulator._runtime.memory import Block
from opstrata.platforms import Platform

if TYPE_CHECKING:
    from opstrata.emulator._runtime.graphs import Capture


class Runtime(Protocol):
    """The CUDA runtime of `device_count` GPUs of one platform. A stream is its raw handle."""

    platform: Platform
    device_count: int

    @property
    def current_device(self) -> int: ...

    def current_stream(self, device: int | None = None) -> int: ...

    def synchronize(self, device: int) -> None:
        """Wait for all of a GPU's work, which a capture refuses."""

    def block_at(self, address: int) -> Block | None:
        """The memory that holds this address, if the GPU can reach it."""

    def capture_on_stream(self, stream: int) -> "Capture | None":
        """The graph that work on this stream of the current GPU goes into."""

    def abandon_captures(self) -> None:
        """Undo what a failed capture leaves behind, so that the next test does not inherit it."""
