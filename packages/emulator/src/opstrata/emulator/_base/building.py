"""Compile a native library, once for each version of its source and each kind of machine."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from opstrata.emulator._base.cache import cache_folder

# What new GPU memory holds. The device writes it, and the machine looks for it.
_POISON = "-DOPSTRATA_POISON=0x7FF5"
# The headers that both include.
_SHARED = Path(__file__).with_name("native")


class BuildError(RuntimeError):
    """The emulator's native code could not be compiled."""


@dataclass(frozen=True)
class NativeLibrary:
    """A shared library, made of all the C++ below `folder`.

    `made_for` is whatever else the binary depends on, such as the CPU's features. `path_flags` say
    where headers and `libraries` are, which makes no difference to it.
    """

    name: str
    folder: Path
    flags: tuple[str, ...]
    made_for: object
    path_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()

    def built(self) -> Path:
        """Its file. Of processes that ask at once, one builds it and the rest wait."""
        library = cache_folder("native") / f"{self.name}-{self._fingerprint()}.so"
        if not _is_whole(library):
            import filelock  # Only now, since importing it takes a tenth of a second.

            with filelock.FileLock(library.with_suffix(".lock")):
                if not _is_whole(library):
                    self._build(library)
        return library

    def _fingerprint(self) -> str:
        """A home folder may be shared by machines whose C libraries differ."""
        digest = hashlib.sha256(repr((self.flags, self.made_for, platform.libc_ver())).encode())
        own = sorted([*self.folder.rglob("*.cpp"), *self.folder.rglob("*.h")])
        for source in [*own, *sorted(_SHARED.glob("*.h"))]:
            digest.update(source.read_bytes())
        return digest.hexdigest()[:20]

    def _build(self, library: Path) -> None:
        compiler = _compiler()
        includes = f"-I{self.folder}", f"-I{_SHARED}"
        flags = (
            "-std=c++20",
            "-fPIC",
            "-fvisibility=hidden",
            *includes,
            _POISON,
        )
        # The largest first, so that the cores finish together.
        sources = sorted(self.folder.rglob("*.cpp"), key=lambda source: -source.stat().st_size)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            objects = [str(Path(scratch, source.stem + ".o")) for source in sources]
            commands = [
                [*compiler, *flags, *self.flags, *self.path_flags, "-c", str(source), "-o", target]
                for source, target in zip(sources, objects, strict=True)
            ]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(_run, commands))
            linked = Path(scratch, library.name)
            libraries = [f"-l{name}" for name in self.libraries]
            _run([*compiler, "-shared", *objects, *self.path_flags, *libraries, "-o", str(linked)])
            binary = linked.read_bytes()
            linked.write_bytes(binary + hashlib.sha256(binary).digest())  # The loader ignores it.
            linked.replace(library)  # So that no process ever sees half a library.


def _is_whole(library: Path) -> bool:
    """Whether it is there, and ends in its own checksum. Loading a damaged one would crash."""
    if not library.is_file():
        return False
    contents, size = library.read_bytes(), hashlib.sha256().digest_size
    return hashlib.sha256(contents[:-size]).digest() == contents[-size:]


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named[0]}, which was not found" if named else "none was found"
    raise BuildError(
        f"the emulator needs a C++20 compiler to build its core once, and {missing}. "
        "Install g++, or set CXX"
    )


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BuildError(
            "the emulator's core did not compile; it needs a C++20 compiler, such as g++ 11 or "
            f"later.\n$ {shlex.join(command)}\n{done.stderr[-4000:]}"
        )
