"""Platforms from other packages, by the entry-point group `opstrata.platforms`."""

import threading
import warnings
from importlib import metadata

from opstrata.platforms._platform import Platform

_lock = threading.RLock()
_found: dict[str, Platform] = {}
_started = _finished = False


def plugin_platforms() -> dict[str, Platform]:
    """The platform of each plugin whose hardware is present, in order of entry-point name."""
    global _started, _finished  # noqa: PLW0603
    if not _finished:
        with _lock:
            # A plugin may itself ask for the platform, and then sees the plugins before it.
            if not _started:
                _started = True
                problems = _load()
                _finished = True
                for problem in problems:
                    warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return _found


def _load() -> list[str]:
    problems = []
    for entry in sorted(metadata.entry_points(group="opstrata.platforms"), key=lambda e: e.name):
        try:
            platform = entry.load()()
            if not isinstance(platform, Platform | None):
                raise TypeError(f"it must return a Platform or None, not {platform!r}")
        except (Exception, SystemExit) as error:
            problems.append(
                f"skipped the platform plugin {entry.name!r} ({entry.value}): "
                f"{type(error).__name__}: {error}. Mend or uninstall its package."
            )
        else:
            if platform is not None:
                _found[entry.name.lower()] = platform
    return problems
