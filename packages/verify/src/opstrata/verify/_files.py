"""The files that opstrata saves: versioned JSON, written whole or not at all."""

import contextlib
import json
import os
import platform
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opstrata.emulator import is_emulated
from opstrata.platforms import get_platform
from opstrata.verify._errors import UsageError

FORMAT_VERSION = 1
MAX_BYTES = 64 * 2**20

PathLike = str | os.PathLike[str]


def hardware(device: torch.device | str | None = None) -> dict[str, Any]:
    facts = get_platform(device)
    return {
        "kind": facts.kind,
        "name": f"emulated {facts.name}" if is_emulated() and facts.kind != "cpu" else facts.name,
        "arch": facts.arch if not isinstance(facts.arch, tuple) else list(facts.arch),
        "features": sorted(facts.features),
        "memory_bytes": facts.memory_bytes,
        "multiprocessors": facts.multiprocessors,
        "l2_bytes": facts.l2_bytes,
        "threads": torch.get_num_threads(),
    }


def versions() -> dict[str, str | None]:
    """None for a package that is absent, or that runs from a checkout."""

    def installed(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {
        "opstrata": installed("opstrata-verify"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed("triton"),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }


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


def read_bytes(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    try:
        with Path(path).open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise UsageError(f"{path} is over the size limit of {limit >> 20} MiB")
    return content


def parse_json(content: bytes | str, path: PathLike) -> Any:
    try:
        return json.loads(content)  # Given bytes, it takes UTF-8, 16 or 32, with or without a mark.
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged or is not JSON: {error}") from None


def load(path: PathLike, kind: str) -> dict[str, Any]:
    """The document, once its header shows it to be of this kind and of a known version."""
    document = parse_json(read_bytes(path), path)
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
    return document  # type: ignore[no-any-return]
