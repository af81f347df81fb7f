"""Python's side of the device's checks of order, which are in native/order."""

import faulthandler
import functools
from collections.abc import Callable, Iterator
from typing import Any

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.news import MACHINERY
from opstrata.emulator._runtime.races import Cause, Excuse, Line, Mode, Race, Side, Stream
from opstrata.emulator._torch.binding import RawLine, RawRace, RawSide, native


@functools.cache
def name_machinery() -> None:
    native().set_machinery(" ".join(MACHINERY).encode())


def new_races() -> Iterator[Race]:
    """Those that have been found since the last call."""
    raw = RawRace()
    while native().next_race(raw):
        yield Race(Cause(raw.cause), Excuse(raw.excuse), _side(raw.earlier), _side(raw.later))


def _side(raw: RawSide) -> Side:
    line, caller = (_line(each) for each in raw.lines)
    if raw.label is None:
        return Side(None, None, Mode(raw.mode), None, line, caller, False)
    work, *parameters = raw.label.decode().split(" ")
    tensor = parameters[raw.argument] if 0 <= raw.argument < len(parameters) else None
    stream = Stream(raw.device, raw.branch - 1 if raw.branch else raw.stream)
    return Side(work, tensor, Mode(raw.mode), stream, line, caller, bool(raw.is_replayed))


def _line(raw: RawLine) -> Line | None:
    return None if raw.file is None else Line(raw.file.decode(), raw.number)


def fault_handler_patches() -> list[Patch]:
    """Python's handler would take a touch of guarded memory for a crash, so ours goes before it."""

    def guarding_after(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            native().keep_guarding()
            return result

        return call

    names = "enable", "disable"
    return [(faulthandler, name, guarding_after(getattr(faulthandler, name))) for name in names]
