"""Compile the native machine, once for each version of its source and each kind of CPU."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from opstrata.emulator._cache import cache_folder

_SOURCES = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native",
    # The lowering says where a product is fused with a sum, so the C++ compiler must not.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


class BuildError(RuntimeError):
    """The emulator's native core could not be compiled."""


def built_library() -> Path:
    """The shared library. Of processes that ask at once, one builds it and the rest wait."""
    library = cache_folder("native") / f"machine-{_fingerprint()}.so"
    if not library.exists():
        import filelock  # Only now, since importing it takes a tenth of a second.

        with filelock.FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _build(library)
    return library


def _fingerprint() -> str:
    """A home folder may be shared by machines whose CPUs or C libraries differ."""
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    digest = hashlib.sha256(repr((_FLAGS, features, platform.libc_ver())).encode())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _build(library: Path) -> None:
    compiler = _compiler()
    # The largest first, so that the cores finish together.
    sources = sorted(_SOURCES.glob("*.cpp"), key=lambda source: -source.stat().st_size)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        objects = [str(Path(scratch, source.stem + ".o")) for source in sources]
        commands = [
            [*compiler, *_FLAGS, "-c", str(source), "-o", target]
            for source, target in zip(sources, objects, strict=True)
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, commands))
        linked = Path(scratch, library.name)
        _run([*compiler, "-shared", *objects, "-o", str(linked)])
        linked.replace(library)  # So that no process ever sees half a library.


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
