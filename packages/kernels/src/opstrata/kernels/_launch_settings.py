"""Tables of launch settings: a row for each GPU, unless `opstrata tune` has found a better one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from opstrata.core.internal import overrides
from opstrata.platforms import Platform, on_platform_change

Row = TypeVar("Row", bound=tuple[int, ...])  # A NamedTuple.

_GPUS = {(8, 0): "a100", (9, 0): "h100", (10, 0): "b200"}
_listeners: list[Callable[[], object]] = []
_watchers: list[list["Table[Any]"]] = []


class Table(Generic[Row]):
    """The settings of one kind of launch.

    Args:
        name: What a profile calls it.
        default: For an NVIDIA GPU with no row of its own. It fits the least shared memory.
        others: What `tune` tries besides, on the GPUs that can have a row.
        rows: By "a100", "h100", "b200" or "amd".
    """

    def __init__(self, name: str, default: Row, others: Sequence[Row] = (), **rows: Row) -> None:
        self.name = name
        self._default, self._others, self._rows = default, others, rows
        self._forced: Row | None = None

    def row(self, platform: Platform) -> Row:
        """The settings to launch with."""
        for used in _watchers:
            if self not in used:
                used.append(self)
        if self._forced is not None:
            return self._forced
        return self._in_profile(platform) or self.untuned(platform)

    def untuned(self, platform: Platform) -> Row:
        return self._rows.get(_gpu(platform), self._default)

    def choices(self, platform: Platform) -> list[Row]:
        """The untuned row, and then all else that may be used. Tests hold each to be right."""
        rows = [self.untuned(platform)]
        if _gpu(platform) in _GPUS.values():
            rows += [row for gpu, row in self._rows.items() if gpu != "amd"]
            rows += [self._default, *self._others]
        return list(dict.fromkeys(rows))

    @contextmanager
    def using(self, row: Row) -> Iterator[None]:
        """Within the block every launch has this row, whatever a profile says."""
        before, self._forced = self._forced, row
        _tell_listeners()
        try:
            yield
        finally:
            self._forced = before
            _tell_listeners()

    def _in_profile(self, platform: Platform) -> Row | None:
        profile = overrides.active_profile()
        if profile is None or self.name not in profile.launch_settings:
            return None
        if not profile.suits(platform):
            return None
        for row in self.choices(platform):
            if as_dict(row) == profile.launch_settings[self.name]:
                return row
        profile.warn(f"has settings for {self.name} that this release lacks; its own apply")
        return None


def as_dict(row: Any) -> Mapping[str, int]:
    """As a profile holds it."""
    fields: Mapping[str, int] = row._asdict()
    return fields


def _gpu(platform: Platform) -> str:
    return "amd" if platform.is_hip() else _GPUS.get(platform.arch or (0, 0), "")


@contextmanager
def tables_used() -> Iterator[list[Table[Any]]]:
    """Gives a list, to which each table is added that a launcher reads within the block."""
    used: list[Table[Any]] = []
    _watchers.append(used)
    _tell_listeners()  # A replayed call would read none.
    try:
        yield used
    finally:
        _watchers.pop()


def on_settings_change(callback: Callable[[], object]) -> None:
    """Call `callback()` after anything that may change which row a table gives."""
    _listeners.append(callback)


def _tell_listeners() -> None:
    for listener in _listeners:
        listener()


on_platform_change(_tell_listeners)
overrides.profile_listeners.append(_tell_listeners)
