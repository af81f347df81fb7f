"""What the layers below torch need of the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from opstrata.emulator._runtime.memory import Block
from opstrata.emulator._runtime.races import Race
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

    def estimating(self) -> AbstractContextManager[None]:
        """Within the block torch's ops go to the estimate, and large ones do not run."""

    def block_at(self, address: int) -> Block | None:
        """The memory that holds this address, if the GPU can reach it."""

    def latest_serial(self) -> int:
        """A block that is allocated from now on has a higher one."""

    def poison(self, block: Block) -> None:
        """Make it as if it had never been written."""

    def open_pinned(self, block: Block) -> None:
        """Until `close_pinned`, a touch of this block is the GPU's, and not the host's."""

    def close_pinned(self) -> None: ...

    def check_launch(
        self, label: bytes, device: int, stream: int, is_dependent: bool, footprint: int
    ) -> bool:
        """Hold a launch that has run against earlier work. Gives whether there are `new_races`.

        `label` has the kernel's name and those of its pointers, between spaces.
        """

    def new_races(self) -> Iterator[Race]:
        """Those that have been found since the last call."""

    def capture_on_stream(self, stream: int) -> "Capture | None":
        """The graph that work on this stream of the current GPU goes into."""

    def abandon_captures(self) -> None:
        """Undo what a failed capture leaves behind, so that the next test does not inherit it."""
