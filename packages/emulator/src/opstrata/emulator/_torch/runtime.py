"""One block's GPUs: which is current, their generators, their memory and their captures."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opstrata.emulator._base import gpus
from opstrata.emulator._engine.address_space import Allocation
from opstrata.emulator._runtime.graphs import Capture, cuda_error
from opstrata.emulator._runtime.memory import Block
from opstrata.emulator._runtime.races import Race
from opstrata.emulator._runtime.session import current_runtime
from opstrata.emulator._torch import order
from opstrata.emulator._torch.binding import BlockFacts, Origin, call_own_op, native, settings
from opstrata.platforms import Platform

_capture_numbers = itertools.count(1)


class NativeRuntime:
    """The `Runtime` of the native device.

    With `skips_work`, torch's ops give results of the right shape and compute nothing, and memory
    has no limit.
    """

    def __init__(self, platform: Platform, device_count: int = 1, skips_work: bool = False) -> None:
        self.platform, self.device_count = platform, device_count
        self.has_warned_of_times = False
        self.captures: dict[int, Capture] = {}  # Those that are running, by number.
        self._skips_work = skips_work
        self._is_estimating = False
        self._sync_debug_mode = 0
        self._failed_streams: set[int] = set()

    @contextmanager
    def current(self, outer: "NativeRuntime | None") -> Iterator[None]:
        """Within the block the device is this one, and this thread starts on its first GPU."""
        device, devices = self.current_device, range(self.device_count)
        streams = [native().get_stream(index) for index in devices]
        self._configure()
        native().finish_all_work()
        if outer is None:
            native().restart_stream_pools()
        native().set_device(0)
        for index in devices:
            native().set_stream(index, 0)
        try:
            yield
        finally:
            self.abandon_captures()
            native().finish_all_work()
            list(self.new_races())  # Its session has ended, so they are nobody's.
            native().set_device(device)
            for index, stream in zip(devices, streams, strict=True):
                native().set_stream(index, stream)
            if outer is None:
                ctypes.memset(ctypes.byref(settings()), 0, ctypes.sizeof(settings()))
                native().require_initialisation()
            else:
                outer._configure()

    def _configure(self) -> None:
        settings().device_count = self.device_count
        settings().memory_bytes = 0 if self._skips_work else gpus.memory_bytes(self.platform)
        settings().reports_waits = self._sync_debug_mode
        settings().skips_work = self._skips_work
        settings().is_estimating = self._is_estimating
        for index, generator in enumerate(self.generators):
            native().set_default_generator(index, generator._cdata)  # type: ignore[attr-defined]
        native().require_initialisation()

    @functools.cached_property
    def generators(self) -> tuple[torch.Generator, ...]:
        """Each GPU's default one."""
        return tuple(torch.Generator(f"cuda:{index}") for index in range(self.device_count))

    @property
    def sync_debug_mode(self) -> int:
        return self._sync_debug_mode

    def set_sync_debug_mode(self, mode: int) -> None:
        self._sync_debug_mode = settings().reports_waits = mode

    @contextmanager
    def estimating(self) -> Iterator[None]:
        self._is_estimating = settings().is_estimating = True
        try:
            yield
        finally:
            self._is_estimating = settings().is_estimating = False

    # Devices and streams.

    @property
    def current_device(self) -> int:
        return int(native().get_device())

    def set_device(self, index: int) -> None:
        native().set_device(self.checked(index))

    def checked(self, index: int | None) -> int:
        """A GPU's index, where None or a negative one means the current GPU."""
        if index is None or index < 0:
            return self.current_device
        if index >= self.device_count:
            raise cuda_error("invalid device ordinal")
        return index

    def current_stream(self, device: int | None = None) -> int:
        return int(native().get_stream(self.checked(device)))

    def set_stream(self, device: int, stream: int) -> None:
        self.set_device(device)
        native().set_stream(self.current_device, stream)

    def synchronize(self, device: int) -> None:
        call_own_op("synchronize", device)

    # Memory.

    def block_at(self, address: int) -> Block | None:
        facts = BlockFacts()
        if not native().find_block(address, facts):
            return None
        allocation = Allocation(facts.begin, facts.end - facts.begin, bool(facts.is_poisoned))
        device = None if facts.device < 0 else facts.device
        return Block(allocation, device, facts.serial, bool(facts.pool))

    def latest_serial(self) -> int:
        return int(native().latest_serial())

    def poison(self, block: Block) -> None:
        native().poison_block(block.allocation.address)

    def watch(self, block: Block) -> None:
        native().mark_captured(block.allocation.address)

    def watched_blocks_freed(self) -> int:
        return _captured_blocks_freed().value

    # Order.

    def open_pinned(self, block: Block) -> None:
        native().open_pinned(block.allocation.address)

    def close_pinned(self) -> None:
        native().close_pinned()

    def check_launch(
        self, label: bytes, device: int, stream: int, is_dependent: bool, footprint: int
    ) -> bool:
        return bool(native().check_launch(label, device, stream, is_dependent, footprint))

    def new_races(self) -> Iterator[Race]:
        return order.new_races()

    def origin_here(self, graph: int) -> Origin:
        origin = Origin()
        native().find_origin(graph, origin)
        return origin

    @contextmanager
    def replaying(self) -> Iterator[Callable[[object, int], None]]:
        native().begin_replay(self.current_device, self.current_stream())
        try:
            yield native().begin_step
        finally:
            native().end_replay()

    # Captures.

    def begin_capture(self, pool: int) -> int:
        """On the current stream. Gives its number in `captures`."""
        number = next(_capture_numbers)
        self.captures[number] = Capture(self, number, self.current_stream())
        native().begin_capture(self.current_device, self.current_stream(), number, pool)
        return number

    def end_capture(self, number: int) -> Capture:
        native().end_capture(number)
        capture = self.captures.pop(number)
        if capture.is_invalidated or capture.unjoined_streams():
            self._failed_streams.add(self.current_stream())
        return capture

    def capture_on_stream(self, stream: int) -> Capture | None:
        if not self.captures:
            return None
        return self.captures.get(native().capture_on_stream(self.current_device, stream))

    def abandon_captures(self) -> None:
        for device in range(self.device_count):
            stream = native().get_stream(device)
            if stream in self._failed_streams or native().capture_on_stream(device, stream):
                native().set_stream(device, 0)
        for number in self.captures:
            native().end_capture(number)
        self.captures.clear()
        self._failed_streams.clear()


@functools.cache
def _captured_blocks_freed() -> ctypes.c_int64:
    return ctypes.c_int64.in_dll(native(), "captured_blocks_freed")


def runtime() -> NativeRuntime:
    """The current one, for a stand-in that someone may have kept after its block."""
    current: Any = current_runtime()
    if current is None:
        raise RuntimeError("there is no emulated GPU outside an emulate() block")
    found: NativeRuntime = current
    return found


def view_on_gpu(tensor: torch.Tensor, device: int | None = None) -> torch.Tensor:
    """A tensor over the same memory on that GPU, by default the current one. No page is touched.

    The host's memory becomes reachable. The GPU's own is not kept in use by the view.
    """
    view: torch.Tensor = call_own_op("view_on_gpu", tensor, -1 if device is None else device)
    return view
