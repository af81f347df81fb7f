"""One installed copy of Triton, and the parts of it that the emulator reaches into."""

import functools
import importlib
import tempfile
from collections.abc import Callable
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

    def parse(self, text: str, context: Any) -> Any:
        """A module of MLIR, which Triton reads only from a file."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.ttir")
            path.write_text(text, encoding="utf-8")
            module = self.native.ir.parse_mlir_module(str(path), context)
        module.context = context  # So that it lives as long.
        return module

    def run_pass(self, add_pass: Callable[[Any], None], module: Any) -> None:
        manager = self.native.ir.pass_manager(module.context)
        add_pass(manager)
        manager.run(module, "emulator")

    def target(self, platform: Platform) -> Any:
        backend = "hip" if platform.is_hip() else "cuda"
        return self.compiler.GPUTarget(
            backend, gpus.triton_arch(platform), gpus.warp_size(platform)
        )


@functools.cache
def triton_named(name: str) -> Triton:
    return Triton(name)
