"""Keep what is built under the emulator out of the user's cache, be it a folder or a server."""

import functools
import json
import zlib
from pathlib import Path
from typing import Any

from opstrata.emulator._base.cache import cache_folder
from opstrata.emulator._triton.package import Triton


def own_cache(triton: Triton, key: str) -> Any:
    """Triton's `CacheManager` for one build. If any of its files is damaged, it has none."""
    return _manager_class(triton)(key)


@functools.cache
def _manager_class(triton: Triton) -> Any:
    class OwnCacheManager(triton.module("runtime.cache").FileCacheManager):  # type: ignore[misc]
        def __init__(self, key: str) -> None:
            self._folder = cache_folder("triton") / key
            self._folder.mkdir(exist_ok=True)
            self.key, self.cache_dir = key, str(self._folder)
            self.lock_path = str(self._folder / "lock")

        def put_group(self, filename: str, group: dict[str, str]) -> Any:
            checksums = {name: _checksum(Path(path)) for name, path in group.items()}
            return self.put(json.dumps(checksums), f"__grp__{filename}")

        def get_group(self, filename: str) -> dict[str, str] | None:
            try:
                checksums = dict(json.loads((self._folder / f"__grp__{filename}").read_bytes()))
                found = {name: _checksum(self._folder / name) for name in checksums}
            except (OSError, TypeError, ValueError):
                return None
            return (
                {name: str(self._folder / name) for name in found} if found == checksums else None
            )

    return OwnCacheManager


def _checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())
