"""What the native device tells Python while an op runs. Whatever is raised here, the op raises."""

import functools
import warnings
import weakref
from collections.abc import Callable

from opstrata.emulator._runtime.session import current_runtime, report_races, unsupported
from opstrata.emulator._torch import estimating
from opstrata.emulator._torch.binding import BODY_KEY, call_own_op, native, own_library
from opstrata.emulator._torch.runtime import runtime

_SYNC = "called a synchronizing CUDA operation"
_ISOLATION = (
    "dependency created on uncaptured work in another stream. A stream joins a capture by waiting "
    "for one that is in it, before its own work; wait for earlier work before the capture begins"
)


class NeedsValues(Exception):
    """An op reads a tensor's values on the host, where work is skipped and so there are none."""


@functools.cache
def listen() -> None:
    own_library().define("hear(str event, int number, str text, int handle, int stream) -> ()")
    own_library().impl("hear", _hear, BODY_KEY)


def _hear(event: str, number: int, text: str, handle: int, stream: int) -> None:
    """`number` is a capture's, or 0."""
    if event == "races":
        report_races()
    elif event == "step":
        _add_step(number, stream, text, _Step(handle))
    elif event == "record":
        runtime().captures[number].add_record(stream, handle)
    elif event == "wait for record":
        runtime().captures[number].add_wait(stream, handle)
    elif event == "outside wait":
        raise runtime().captures[number].invalidated(_ISOLATION)
    elif event == "wait":
        _note_wait(number)
    elif event == "forbidden":
        raise runtime().captures[number].invalidated()
    elif event == "captured event":
        reason = "operation not permitted on an event last recorded in a capturing stream"
        raise runtime().captures[number].invalidated(reason)
    elif event == "foreach begins":
        estimating.begin_foreach()
    elif event == "foreach ends":
        estimating.end_foreach(text)
    elif event == "timed":
        _warn_of_times()
    elif event == "needs values":
        raise NeedsValues(f"{text} reads the values of a tensor")
    elif event == "not on the CPU":
        reason = text.partition(". ")[0].strip()
        raise unsupported(f"torch cannot run this on the CPU that emulates the GPU: {reason}")
    else:
        raise unsupported(text)


def _note_wait(capture: int) -> None:
    if runtime().sync_debug_mode == 2:
        raise RuntimeError(_SYNC)
    if runtime().sync_debug_mode == 1:
        warnings.warn(_SYNC, stacklevel=3)
    if capture:
        raise runtime().captures[capture].invalidated()


def _warn_of_times() -> None:
    if current_runtime() is not None and not runtime().has_warned_of_times:
        runtime().has_warned_of_times = True
        message = "this GPU is emulated: elapsed_time is the emulator's time, and no GPU's"
        warnings.warn(message, stacklevel=3)


class _Step:
    """One of torch's ops in a graph. It owns a `Step` of outline.h."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        destroy: Callable[[int], None] = native().destroy_step
        weakref.finalize(self, destroy, handle).atexit = False

    def __call__(self) -> None:
        call_own_op("replay", self._handle)

    def addresses(self) -> list[int]:
        found: list[int] = []
        while address := native().step_address(self._handle, len(found)):
            found.append(address)
        return found


def _add_step(capture: int, stream: int, name: str, step: _Step) -> None:
    used = []
    for number, address in enumerate(step.addresses(), 1):
        block = runtime().block_at(address)
        if block is None:
            raise (
                runtime().captures[capture].invalidated("an illegal memory access was encountered")
            )
        used.append((f"tensor {number}", block))
    runtime().captures[capture].add(stream, name, step, used)
