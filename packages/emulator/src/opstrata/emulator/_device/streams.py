"""Streams and events. Work runs as soon as it is launched, so they matter only to a capture."""

import itertools
import time
import warnings
from typing import Any

import torch

from opstrata.emulator._device.capture import Capture
from opstrata.emulator._device.runtime import cuda_error, runtime

_CUDA = 1  # torch's number for that type of device.
_stream_ids = itertools.count(1)


class Stream:
    """Stands in for `torch.cuda.Stream` and `torch.Stream`."""

    device_type = _CUDA

    def __init__(self, device: Any = None, priority: int = 0, **known: int) -> None:
        self.device_index = runtime().index_of(known.get("device_index", device))
        self.stream_id = known["stream_id"] if "stream_id" in known else next(_stream_ids)
        self.priority = priority
        self.has_failed_capture = False
        self._contexts: list[Any] = []

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.device_index)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    native_handle = cuda_stream

    @property
    def key(self) -> tuple[int, int]:
        return self.device_index, self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def is_capturing(self) -> bool:
        return self.key in runtime().captures

    def query(self) -> bool:
        self._refuse_in_capture()
        return True

    def synchronize(self) -> None:
        self._refuse_in_capture()
        runtime().note_sync()

    def _refuse_in_capture(self) -> None:
        if self.is_capturing():
            raise runtime().captures[self.key].invalidated()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def __enter__(self) -> "Stream":
        self._contexts.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._contexts.pop().__exit__(*error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        super().__init__(device, stream_id=stream_ptr)


class Event:
    """Stands in for `torch.cuda.Event`. Its clock is the host's."""

    def __init__(self, enable_timing: bool = False, *options: bool, **named_options: bool) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None
        self._capture: Capture | None = None
        self.device: torch.device | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or runtime().current_stream()
        self.device, self._capture = stream.device, runtime().captures.get(stream.key)
        if self._capture is None:
            self._note_time()
        else:
            self._capture.add("an event", self._note_time, {})

    def _note_time(self) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """A stream that waits for an event of a capture joins that capture."""
        captures = runtime().captures
        if self._capture is not None and self._capture in captures.values():
            captures[(stream or runtime().current_stream()).key] = self._capture

    def query(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if self._capture is not None and self._capture in runtime().captures.values():
            self._capture.invalidated()
            raise cuda_error(
                "operation not permitted on an event last recorded in a capturing stream"
            )

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds of emulation, with a warning that says so."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not runtime().has_warned_of_times:
            runtime().has_warned_of_times = True
            message = "this GPU is emulated: elapsed_time is the emulator's time, and no GPU's"
            warnings.warn(message, stacklevel=2)
        return 1e3 * (end_event._time - self._time)


class AcceleratorEvent(Event):
    """Stands in for `torch.Event`, which takes a device first."""

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: bool) -> None:
        super().__init__(enable_timing)
