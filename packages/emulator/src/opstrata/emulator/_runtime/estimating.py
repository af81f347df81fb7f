"""The state of one `EmulatedGpu.estimate`: the steps so far, and what they have left behind."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from opstrata.emulator._analysis.cost.hardware import Hardware, hardware_of
from opstrata.emulator._base.cost import Bound, Cost, Step
from opstrata.emulator._runtime.runtime import Runtime

_SEVERAL_STREAMS = "it is on another stream than the step before, but its time is added to that's"


class Estimation:
    """While this is a session's `estimation`, each launch and op adds a step to it.

    `made_up` has the serials of the blocks in which any estimate has left values that were made up.
    """

    def __init__(self, runtime: Runtime, made_up: set[int]) -> None:
        self.hardware: Hardware = hardware_of(runtime.platform)
        self.is_trial = False  # Of an autotuner's config.
        self.surveys: dict[Any, Any] = {}  # Those that hold for any launch with the same key.
        self.choices: dict[Any, dict[Any, Any]] = {}  # Each autotuner's cache.
        self._runtime = runtime
        self._steps: list[Step] = []
        self._stream: tuple[int, int] | None = None
        self._made_up = made_up
        self._serial_before = runtime.latest_serial()
        self._new_noise: dict[int, int] = {}  # Addresses, by their blocks' serials.
        self._group_start = 0
        self._traffic = 0
        self._last_touched: dict[int, int] = {}  # By a tensor's address, the traffic before that.
        self._lock = threading.Lock()

    def add(self, step: Step, touched: Iterable[int] = (), stream: int | None = None) -> None:
        """`touched` has the addresses of its tensors. Its stream is by default the current one."""
        device = self._runtime.current_device
        place = device, self._runtime.current_stream() if stream is None else stream
        with self._lock:
            if not self.is_trial:
                if self._stream not in (None, place):
                    step = replace(step, doubts=(*step.doubts, _SEVERAL_STREAMS))
                self._stream = place
                self._last_touched.update(dict.fromkeys(touched, self._traffic))
                self._traffic += step.bytes
            self._steps.append(step)

    def amend_last(self, **changes: Any) -> None:
        self._steps[-1] = replace(self._steps[-1], **changes)

    @property
    def last(self) -> Step | None:
        return self._steps[-1] if self._steps else None

    def left_in_l2(self, address: int) -> float:
        """The share of the tensor at this address that earlier steps have left there."""
        if address not in self._last_touched:
            return 0.0
        return self.hardware.kept_in_l2(self._traffic - self._last_touched[address])

    def mark_made_up(self, address: int, is_float: bool) -> None:
        """The tensor at this address does not hold what the GPU would have computed."""
        if (block := self._runtime.block_at(address)) is not None:
            self._made_up.add(block.serial)
            if is_float and block.serial > self._serial_before:
                self._new_noise[block.serial] = address

    def is_any_made_up(self, addresses: Iterable[int]) -> bool:
        blocks = map(self._runtime.block_at, addresses)
        return any(block is not None and block.serial in self._made_up for block in blocks)

    def poison_noise(self) -> None:
        """The call may keep a tensor, as a cache. Later runs must not take noise for values."""
        for serial, address in self._new_noise.items():
            block = self._runtime.block_at(address)
            if block is not None and block.serial == serial:
                self._runtime.poison(block)

    def begin_group(self) -> None:
        self._group_start = len(self._steps)

    def end_group(self, join: Callable[[list[Step]], Step]) -> None:
        """The steps since `begin_group` become one."""
        if group := self._steps[self._group_start :]:
            self._steps[self._group_start :] = [join(group)]

    def try_out(self, call: Callable[[], object]) -> list[Step]:
        """The steps of an autotuner's trial, which do not count."""
        kept, was_trial = self._steps, self.is_trial
        self._steps, self.is_trial = [], True
        try:
            call()
            return self._steps
        finally:
            self._steps, self.is_trial = kept, was_trial

    def cost(self) -> Cost:
        hardware = self.hardware
        steps = [_with_start(step, 0.0) for step in self._steps]
        if steps:
            steps[0] = _with_start(self._steps[0], hardware.start_us)
        rates = hardware.memory_tb_per_s * 1e6, hardware.tensor_tflops * 1e6
        return Cost(hardware.platform.name, tuple(steps), hardware.start_us, *rates)


def _with_start(step: Step, start_us: float) -> Step:
    """The step with so much more time for its launch, which is its bound if that is the most."""
    launch = step.limits.get(Bound.LAUNCH, 0.0) + start_us
    us, limits = step.us + start_us, {**step.limits, Bound.LAUNCH: launch}
    configs = {name: _with_start(each, start_us) for name, each in step.configs.items()}
    bound = Bound.LAUNCH if launch > us / 2 else step.bound
    return replace(step, us=us, bound=bound, limits=limits, configs=configs)
