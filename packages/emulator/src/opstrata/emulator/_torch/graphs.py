"""The stand-in for `torch.cuda.CUDAGraph`. torch's own `torch.cuda.graph` drives it."""

import itertools
import weakref
from typing import Any

from opstrata.emulator._runtime.graphs import Capture, cuda_error
from opstrata.emulator._runtime.races import Stream
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._torch.binding import native
from opstrata.emulator._torch.runtime import runtime

Pool = tuple[int, int]

_pool_numbers = itertools.count(1)


def new_pool() -> Pool:
    """The native device knows a pool by the second number."""
    return 0, next(_pool_numbers)


def is_capturing() -> bool:
    return runtime().capture_on_stream(runtime().current_stream()) is not None


class CUDAGraph:
    """Work that is captured once and replayed."""

    def __init__(self, keep_graph: bool = False, **options: Any) -> None:
        self._capture: Capture | None = None
        self._running: tuple[int, int] | None = None  # The capture's number, and its stream.
        self._pool = new_pool()
        self._release_pool: Any = None

    def capture_begin(self, pool: Pool | None = None, *_: Any, **__: Any) -> None:
        stream = runtime().current_stream()
        if self._capture is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if stream == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if is_capturing():
            raise cuda_error("the operation cannot be performed in the present state")
        self.reset()
        self._pool = pool if pool and pool[1] else self._pool
        native().use_pool(self._pool[1])
        self._release_pool = weakref.finalize(self, native().release_pool, self._pool[1])
        self._release_pool.atexit = False
        self._running = runtime().begin_capture(self._pool[1]), stream

    def capture_end(self) -> None:
        if self._running is None or self._running[1] != runtime().current_stream():
            raise RuntimeError("Capture must end on the same stream it began on.")
        capture, self._running = runtime().end_capture(self._running[0]), None
        if capture.is_invalidated:
            raise cuda_error("operation failed due to a previous error during capture")
        if unjoined := capture.unjoined_streams():
            stream = Stream(runtime().current_device, unjoined[0])
            raise cuda_error(
                f"capturing stream has unjoined work. Make it wait for {stream} before the capture "
                "ends"
            )
        self._capture = capture

    def replay(self) -> None:
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if outer := runtime().capture_on_stream(runtime().current_stream()):
            raise outer.invalidated()
        session = current_session()
        assert session is not None
        self._capture.replay(session.raise_unless_allowed)

    def reset(self) -> None:
        self._capture = None
        if self._release_pool is not None:
            self._release_pool()

    def pool(self) -> Pool:
        return self._pool

    def instantiate(self) -> None:
        """A capture is ready to replay as it is."""

    def register_generator_state(self, generator: Any) -> None:
        """Every generator advances at a replay, registered or not."""
