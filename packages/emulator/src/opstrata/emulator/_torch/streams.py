"""`torch.cuda.Stream` and `Event`. torch's own are thin layers over the real CUDA runtime."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from opstrata.emulator._runtime.session import current_runtime

CUDA = 1  # torch's number for that type of device.


def _device(device: Any) -> torch.device:
    return torch.device("cuda", torch.cuda._utils._get_device_index(device, optional=True))


class Stream(torch.Stream):
    """Stands in for `torch.cuda.Stream`."""

    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **known: int) -> "Stream":
        if "stream_id" in known:
            return super().__new__(cls, **known)
        stream = super().__new__(cls, _device(device), priority=priority)
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.cuda_stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class ExternalStream(Stream):
    """Stands in for `torch.cuda.ExternalStream`."""

    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        index = _device(device).index
        return super().__new__(cls, stream_id=stream_ptr, device_index=index, device_type=CUDA)


class Event(torch.Event):
    """Stands in for `torch.cuda.Event`. Its clock is the host's."""

    _timer: torch.Event  # Its twin, since torch times no event of a subclass.
    _is_timed: bool
    _is_external: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        event = super().__new__(cls, torch.device("cuda"), enable_timing=enable_timing)
        event._timer = torch.Event("cuda", enable_timing=enable_timing)
        event._is_timed, event._is_external = enable_timing, external
        return event

    def record(self, stream: Any = None) -> None:
        if self._is_left_to_replay(stream, self.record):
            return
        super().record(stream)
        if self._is_timed:
            self._timer.record(stream)

    def wait(self, stream: Any = None) -> None:
        if not self._is_left_to_replay(stream, self.wait):
            super().wait(stream)

    def _is_left_to_replay(self, stream: Any, call: Callable[[], None]) -> bool:
        """In a capture an external event orders nothing. Each replay records it or waits for it."""
        runtime = current_runtime()
        if runtime is None or not self._is_external:
            return False
        handle = runtime.current_stream() if stream is None else stream.stream_id
        capture = runtime.capture_on_stream(handle)
        if capture is not None:
            capture.add(handle, "an event", call)
        return capture is not None

    def elapsed_time(self, end_event: Any) -> float:
        return self._timer.elapsed_time(getattr(end_event, "_timer", end_event))

    @property
    def cuda_event(self) -> int:
        return self.event_id
