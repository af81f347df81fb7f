"""One installed copy of Triton, and the parts of it that the emulator reaches into."""

import functools
import importlib
from pathlib import Path
from typing import Any

from opstrata.emulator._base import gpus
from opstrata.platforms import Platform


class Triton:
    """`name` is what it is imported as: "triton", or for instance "tokenspeed_triton"."""

    def __init__(self, name: str) -> None:
        self.name = name
        release = importlib.import_module(name).__version__
        self.version = tuple(int(part) for part in release.split(".")[:2])
        self.compiler = self.module("compiler.compiler")
        self.jit = self.module("runtime.jit")
        self.autotuner = self.module("runtime.autotuner")
        self.errors = self.module("runtime.errors")
        self.knobs = self.module("knobs")
        self.native = self.module("_C.libtriton")
        self.language_folder = str(Path(self.knobs.__file__).with_name("language"))

    def module(self, path: str) -> Any:
        return importlib.import_module(f"{self.name}.{path}")

    def target(self, platform: Platform) -> Any:
        backend = "hip" if platform.is_hip() else "cuda"
        return self.compiler.GPUTarget(
            backend, gpus.triton_arch(platform), gpus.warp_size(platform)
        )


@functools.cache
def triton_named(name: str) -> Triton:
    return Triton(name)
