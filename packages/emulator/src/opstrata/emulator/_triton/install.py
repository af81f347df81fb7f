"""Patch each copy of Triton that is, or becomes, imported."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from opstrata.emulator._base.imports import on_import
from opstrata.emulator._base.patching import patched
from opstrata.emulator._triton.backend import compiler_patches
from opstrata.emulator._triton.caches import cache_patches
from opstrata.emulator._triton.compiled import compiled_kernel_patch
from opstrata.emulator._triton.driver import Driver
from opstrata.emulator._triton.front_end import front_end_patch
from opstrata.emulator._triton.interpreted import without_interpreter
from opstrata.emulator._triton.package import triton_named
from opstrata.emulator._triton.tuning import tuning_patches

# The last of the modules that are patched to be imported.
_COMPILER = "compiler.compiler"


@contextlib.contextmanager
def emulated_triton() -> Iterator[None]:
    """Within the block, Triton builds for the current GPU and launches on the emulator."""
    seen: set[ModuleType] = set()  # A project may list its copy under Triton's name as well.
    with contextlib.ExitStack() as stack:

        def patch(compiler: ModuleType) -> None:
            if compiler in seen or not hasattr(compiler, "CompiledKernel"):
                return
            seen.add(compiler)
            triton = triton_named(compiler.__name__.removesuffix("." + _COMPILER))
            # `reset_active` would try to make a real driver, so the attributes are put back.
            drivers, driver = triton.module("runtime.driver").driver, Driver(triton)
            patches = [(drivers, "_active", driver), (drivers, "_default", driver)]
            patches += [*compiler_patches(triton), *cache_patches(triton)]
            patches += [front_end_patch(triton), *tuning_patches(triton)]
            stack.enter_context(patched([*patches, compiled_kernel_patch(triton)]))
            stack.enter_context(without_interpreter(triton))

        stack.enter_context(on_import(_COMPILER, patch))
        yield
