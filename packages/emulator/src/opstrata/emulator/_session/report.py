"""The file that `--report` writes: versioned JSON, whole or not at all."""

import json
import os
import platform
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opstrata.emulator._runtime.news import News

if TYPE_CHECKING:
    from opstrata.platforms import Platform

_FORMAT, _VERSION = "opstrata.emulation", 1
_SECTIONS = ("launches", "faults", "hazards", "allowed_faults", "unsupported")


class ReportFile:
    """Made before the run, so that a bad path is refused then, with a ValueError."""

    def __init__(self, path: str, gpu: "Platform") -> None:
        self._file = Path(path).absolute()  # The program may change its directory.
        with self._explaining_errors():
            self._check_writable()
        self._header = {"hardware": _hardware(gpu), "versions": _versions()}

    def write(self, news: News) -> None:
        """Raises ValueError if it cannot."""
        sections = news.to_json()
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            **self._header,
            **{name: sections[name] for name in _SECTIONS},
        }
        text = json.dumps(document, indent=1) + "\n"
        with self._explaining_errors():
            if self._is_stream():
                sys.stdout.flush()
                with self._file.open("a", encoding="utf-8") as stream:
                    stream.write(text)
            else:
                _replace(self._file.resolve(), text)

    def _is_stream(self) -> bool:
        """A device, a pipe or an open descriptor, none of which may be replaced."""
        if str(self._file).startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return self._file.exists()
        return self._file.exists() and not self._file.is_file()

    def _check_writable(self) -> None:
        if self._file.is_dir():
            raise OSError("it is a folder; name a file")
        if not self._file.parent.is_dir():
            raise OSError(f"there is no folder {self._file.parent}")
        if self._file.exists() and not os.access(self._file, os.W_OK):
            raise OSError("it is read-only")
        if not self._is_stream():
            tempfile.TemporaryFile(dir=self._file.resolve().parent).close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # The second is pathlib's, for a loop of links.
            reason = getattr(error, "strerror", None) or error
            raise ValueError(f"cannot write the report {self._file}: {reason}") from error


def _replace(file: Path, text: str) -> None:
    temporary = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        if file.exists():
            shutil.copymode(file, temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def _hardware(gpu: "Platform") -> dict[str, Any]:
    import torch

    return {
        "kind": gpu.kind,
        "name": f"emulated {gpu.name}",
        "arch": gpu.arch,
        "features": sorted(gpu.features),
        "memory_bytes": gpu.memory_bytes,
        "multiprocessors": gpu.multiprocessors,
        "l2_bytes": gpu.l2_bytes,
        "threads": torch.get_num_threads(),
    }


def _versions() -> dict[str, str | None]:
    import torch

    return {
        "opstrata": _installed("opstrata-emulator"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _installed("triton"),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # It may run from a checkout.
        return None
