"""What the CUDA runtime would keep: the current device and streams, generators and captures."""

import functools
import threading
import warnings
from typing import TYPE_CHECKING, Any

import torch

from opstrata.emulator._runtime.session import current_runtime
from opstrata.platforms import Platform

if TYPE_CHECKING:
    from opstrata.emulator._device.capture import Capture
    from opstrata.emulator._device.streams import Stream


def cuda_error(message: str) -> RuntimeError:
    """As torch raises an error of the CUDA runtime."""
    error: RuntimeError = torch.AcceleratorError(f"CUDA error: {message}")
    return error


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.streams: dict[int, Stream] = {}


class Runtime:
    """For `device_count` GPUs of one platform.

    With a `backing`, devices are not tracked: every tensor counts as being on GPU 0, and new ones
    are really made on that device, "cpu" or "meta".
    """

    def __init__(
        self, platform: Platform, device_count: int = 1, backing: str | None = None
    ) -> None:
        self.platform, self.device_count = platform, device_count
        self.tracks_devices = backing is None
        self.backing = torch.device(backing or "cpu")
        self.sync_debug_mode = 0
        self.has_warned_of_times = False
        self.captures: dict[tuple[int, int], Capture] = {}  # By device and stream.
        self._thread = _PerThread()

    @property
    def current_device(self) -> int:
        return self._thread.device

    def set_device(self, index: int) -> None:
        self._thread.device = self.checked(index)

    def checked(self, index: int | None) -> int:
        """A GPU's index, where None or a negative one means the current GPU."""
        if index is None or index < 0:
            return self.current_device
        if index >= self.device_count:
            raise cuda_error("invalid device ordinal")
        return index

    def index_of(self, device: Any) -> int:
        """For whatever torch.cuda takes as a device."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        return self.checked(getattr(device, "idx", device))

    @functools.cached_property
    def generators(self) -> tuple[torch.Generator, ...]:
        """Each GPU's default one."""
        from opstrata.emulator._device.generators import GpuGenerator

        return tuple(GpuGenerator(index) for index in range(self.device_count))

    def default_stream(self, device: Any = None) -> "Stream":
        from opstrata.emulator._device.streams import Stream

        return Stream(stream_id=0, device_index=self.index_of(device))

    def current_stream(self, device: Any = None) -> "Stream":
        index = self.index_of(device)
        if index not in self._thread.streams:
            self._thread.streams[index] = self.default_stream(index)
        return self._thread.streams[index]

    def set_stream(self, stream: "Stream") -> None:
        self.set_device(stream.device_index)
        self._thread.streams[stream.device_index] = stream

    def capture_on_stream(self, stream: int) -> "Capture | None":
        """For a raw stream of the current device."""
        return self.captures.get((self.current_device, stream))

    def capture_on(self, device: int) -> "Capture | None":
        """The capture that work on this device's current stream would go into."""
        if not self.captures:
            return None
        return self.captures.get((device, self.current_stream(device).cuda_stream))

    def wait_for(self, device: int) -> None:
        """Note that the host waits for the device's current stream, as `.item()` does."""
        self.note_sync()
        if capture := self.capture_on(device):
            raise capture.invalidated()

    def note_sync(self) -> None:
        """Do what `torch.cuda.set_sync_debug_mode` has asked for."""
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)

    def synchronize(self, device: int) -> None:
        """Work has always finished, but waiting for a whole device is refused in a capture."""
        for (own_device, _), capture in self.captures.items():
            if own_device == device:
                raise capture.invalidated()

    def abandon_captures(self) -> None:
        """Undo what a failed capture leaves behind, so that the next test does not inherit it."""
        self.captures.clear()
        streams = self._thread.streams
        for device in [device for device, stream in streams.items() if stream.has_failed_capture]:
            del streams[device]


def runtime() -> Runtime:
    """The current one, for a stand-in that someone may have kept after its block."""
    current = current_runtime()
    if current is None:
        raise RuntimeError("there is no emulated GPU outside an emulate() block")
    return current
