"""Kernels that other installed packages offer."""

import threading
import warnings
from importlib.metadata import entry_points

_GROUP = "opstrata.kernels"
_lock = threading.RLock()
_started = False


def load_plugins() -> None:
    """Import each entry point once, and call it if it names a function."""
    global _started  # noqa: PLW0603
    with _lock:
        if _started:
            return
        _started = True  # Set first: a plugin may itself look up or call an op.
        for entry in sorted(entry_points(group=_GROUP), key=lambda entry: entry.name):
            try:
                loaded = entry.load()
                if entry.attr and callable(loaded):
                    loaded()
            except Exception as error:
                warnings.warn(
                    f"the kernel plugin {entry.name!r} ({entry.value}) failed to load: "
                    f"{type(error).__name__}: {error}",
                    stacklevel=2,
                )
