"""The files that opstrata saves: JSON under a header that names its kind and its version."""

import json
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from opstrata.harness.errors import UsageError
from opstrata.harness.machine import hardware, versions
from opstrata.harness.writing import PathLike, write_text

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
# A value of two bytes can take a hundred once it is read. A true file of MAX_BYTES has fewer.
_MOST_VALUES = 2**22


def save(path: PathLike, kind: str, payload: Mapping[str, Any]) -> None:
    """Save `payload` under a header. Its own "hardware" or "versions" replace this process's."""
    document = {
        "format": f"opstrata.{kind}",
        "version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "hardware": payload.get("hardware") or hardware(),
        "versions": versions(),
        **payload,
    }
    write_text(path, json.dumps(document, indent=1) + "\n")


def read_text(path: PathLike, limit: int = MAX_BYTES) -> str:
    """UTF-8, 16 or 32. In any other encoding, only the letters beyond ASCII are lost."""
    try:
        with Path(path).open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise UsageError(f"{path} is over the size limit of {limit >> 20} MiB")
    return content.decode(json.detect_encoding(content), errors="replace")


def load(path: PathLike, kind: str, record: type[T]) -> T:
    """The file as a `record`, a dataclass, once its header shows its kind and a known version."""
    import msgspec  # Only now, since a checkout on a machine with no package index may lack it.

    text = read_text(path)
    if sum(map(text.count, ",[{")) > _MOST_VALUES:
        raise UsageError(f"{path} is damaged: it holds more values than any {kind} file does")
    try:
        document = json.loads(text)  # Unlike msgspec's, it reads all that `json.dumps` writes.
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or is not JSON: {error}") from None
    _check_header(document, kind, path)
    try:
        return msgspec.convert(document, record)
    except (ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def _check_header(document: Any, kind: str, path: PathLike) -> None:
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"opstrata.{kind}":
        instead = f", but an {found!r:.40} file" if found else ""
        raise UsageError(f"{path} is not an opstrata {kind} file{instead}")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is damaged: its format version is {version!r:.40}")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this opstrata reads up to "
            f"{FORMAT_VERSION}; upgrade opstrata"
        )
