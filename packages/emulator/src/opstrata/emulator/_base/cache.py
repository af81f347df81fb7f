"""Where the emulator keeps what it has built. The folder may be deleted at any time."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path


def cache_folder(part: str) -> Path:
    """Under OPSTRATA_CACHE_DIR, or else the user's cache. Temporary if that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(os.environ.get("OPSTRATA_CACHE_DIR") or Path(home, "opstrata"), "emulator", part)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _temporary(part)
    return folder if os.access(folder, os.W_OK) else _temporary(part)


@functools.cache
def _temporary(part: str) -> Path:
    folder = tempfile.mkdtemp(prefix="opstrata-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
