"""The stand-in for `torch.cuda.CUDAGraph`. torch's own `torch.cuda.graph` drives it."""

import itertools
from typing import Any

from opstrata.emulator._device.capture import Capture
from opstrata.emulator._device.runtime import cuda_error, runtime
from opstrata.emulator._device.streams import Stream

_pool_ids = itertools.count(1)


def new_pool() -> tuple[int, int]:
    """Graphs share no memory here, so a pool is only a name."""
    return 0, next(_pool_ids)


class CUDAGraph:
    """Work that is captured once and replayed."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._capture: Capture | None = None
        self._stream: Stream | None = None  # While it captures.
        self._pool = new_pool()

    def capture_begin(self, pool: tuple[int, int] | None = None, *_: Any, **__: Any) -> None:
        stream = runtime().current_stream()
        if self._capture is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if stream.stream_id == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.is_capturing():
            raise cuda_error("the operation cannot be performed in the present state")
        self._pool, self._stream = pool or self._pool, stream
        self._capture = runtime().captures[stream.key] = Capture()

    def capture_end(self) -> None:
        stream, capture, captures = self._stream, self._capture, runtime().captures
        if stream is None or capture is None or stream != runtime().current_stream():
            raise RuntimeError("Capture must end on the same stream it began on.")
        for key in [key for key, each in captures.items() if each is capture]:
            del captures[key]
        self._stream, stream.has_failed_capture = None, capture.is_invalidated
        if capture.is_invalidated:
            self._capture = None
            raise cuda_error("operation failed due to a previous error during capture")

    def replay(self) -> None:
        if self._capture is None or self._stream is not None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if outer := runtime().capture_on(runtime().current_device):
            raise outer.invalidated()
        self._capture.replay()

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self) -> None:
        """A capture is ready to replay as it is."""

    def register_generator_state(self, generator: Any) -> None:
        """Every generator advances at a replay, registered or not."""
