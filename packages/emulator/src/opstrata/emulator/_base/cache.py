"""Where the emulator keeps what it has built. The folder may be deleted at any time."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path


def cache_folder(part: str) -> Path:
    """Under OPSTRATA_CACHE_DIR, or else the user's cache. Temporary if that cannot be written."""
    import platformdirs  # Only now, so that a checkout on a real GPU can do without it.

    root = os.environ.get("OPSTRATA_CACHE_DIR") or platformdirs.user_cache_dir("opstrata")
    folder = Path(root, "emulator", part)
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


def ensure_file(path: Path, contents: bytes, mode: int = 0o644) -> None:
    """Write it, unless it holds exactly that already. No process ever sees half of it."""
    if path.is_file() and path.read_bytes() == contents:
        return
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    Path(file.name).chmod(mode)
    Path(file.name).replace(path)
