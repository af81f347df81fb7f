"""Write a file whole or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from opstrata.harness.errors import UsageError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike | None) -> None:
    """Refuse a bad destination now, and not after minutes of work."""
    if path is None:
        return
    with _as_usage_error(path):
        file = Path(path)
        if file.is_dir():
            raise UsageError(f"cannot write {file}: it is a folder; name a file")
        if not file.parent.is_dir():
            raise UsageError(f"cannot write {file}: there is no folder {file.parent}")
        if _own_descriptor(file) is not None or file.is_fifo():  # Opening a pipe would wait.
            return
        if file.exists():
            with file.open("ab", buffering=0) as stream:
                stream.write(b"")
        if not is_stream(file):
            tempfile.TemporaryFile(dir=file.resolve().parent).close()


def write_text(path: PathLike, text: str) -> None:
    """A file is replaced whole and keeps its mode. A device or a pipe is written through."""
    file = Path(path)
    with _as_usage_error(path):
        if not is_stream(file):
            check_writable(path)
            _replace(file.resolve(), text)
            return
        descriptor = _own_descriptor(file)
        for printed in (sys.stdout, sys.stderr):
            printed.flush()
        # Its own descriptor is kept, since opening the path again would lose the place in the file.
        target = file if descriptor is None else os.dup(descriptor)
        with open(target, "a", encoding="utf-8", newline="") as stream:  # noqa: PTH123
            stream.write(text)


def is_stream(file: Path) -> bool:
    """A device, a pipe, or a file that this process prints to, none of which may be replaced."""
    return (file.exists() and not file.is_file()) or _own_descriptor(file) is not None


def _own_descriptor(file: Path) -> int | None:
    """For a path such as /dev/stdout or /dev/fd/3, or the file that this process prints to."""
    descriptors = [1, 2]
    if file.name.isdigit() and file.parent.name == "fd":
        descriptors.insert(0, int(file.name))
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if os.path.samestat(file.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _replace(file: Path, text: str) -> None:
    temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("w", encoding="utf-8", newline="") as stream:
            if file.exists():
                shutil.copymode(file, temporary)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _as_usage_error(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # The second is pathlib's, for a loop of links.
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot write {path}: {reason}") from error
