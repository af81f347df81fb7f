"""The files that opstrata saves: JSON under a header that names its kind and its version."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from opstrata.harness.errors import UsageError
from opstrata.harness.machine import hardware, versions
from opstrata.harness.writing import PathLike, write_text

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20
# Python writes these numbers, which JSON lacks, as bare words. They are read as text.
_NOT_FINITE = re.compile(r"(?<= )(-?Infinity|NaN)(?=,?\r?\n)")
# A value of two bytes can take a hundred once it is read. A true file of MAX_BYTES has fewer.
_MOST_VALUES = 2**22


@dataclass(frozen=True)
class _Header:
    format: str | None = None
    version: int | None = None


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
    text = _NOT_FINITE.sub(r'"\1"', read_text(path))
    header = _decode(text, _Header, f"{path} is damaged or is not an opstrata {kind} file")
    if header.format != f"opstrata.{kind}":
        instead = f", but an {header.format!r:.40} file" if header.format else ""
        raise UsageError(f"{path} is not an opstrata {kind} file{instead}")
    if header.version is None or header.version < 1:
        raise UsageError(f"{path} is damaged: its format version is {header.version}")
    if header.version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {header.version}, and this opstrata reads up to "
            f"{FORMAT_VERSION}; upgrade opstrata"
        )
    if sum(map(text.count, ",[{")) > _MOST_VALUES:
        raise UsageError(f"{path} is damaged: it holds more values than any {kind} file does")
    return _decode(text, record, f"{path} is damaged")


def _decode(text: str, record: type[T], complaint: str) -> T:
    """What the record has no field for is passed over, and takes no memory."""
    import msgspec  # A checkout on a machine with no package index may lack it.

    try:
        return msgspec.json.decode(text, type=record)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{complaint}: {error}") from None
