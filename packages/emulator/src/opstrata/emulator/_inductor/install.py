"""Turn the compiler's side of the emulation on and off, without importing the compiler."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from opstrata.emulator._base.imports import patched_on_import
from opstrata.emulator._base.patching import patched, variables_set
from opstrata.emulator._inductor import caches, launching
from opstrata.emulator._inductor.graph_trees import graph_tree_patches

_PATCHES = (
    ("torch._dynamo.package", caches.package_patches),
    ("torch._inductor.async_compile", launching.worker_patches),
    ("torch._inductor.codecache", caches.key_patches),
    ("torch._inductor.codecache", caches.source_patches),
    ("torch._inductor.output_code", caches.graph_source_patches),
    ("torch._inductor.runtime.benchmarking", launching.benchmark_patches),
    ("torch._inductor.runtime.triton_helpers", launching.driver_patches),
    ("torch._inductor.runtime.triton_heuristics", launching.launcher_patches),
)


@contextmanager
def emulated_inductor() -> Iterator[None]:
    """What nested blocks share. It starts before torch's side does."""
    caches.forget_real_gpus_code()
    with ExitStack() as stack:
        stack.enter_context(variables_set(caches.cache_variables()))
        stack.enter_context(patched([*launching.allocation_patches(), *graph_tree_patches()]))
        stack.enter_context(caches.noting_compiled_code())
        for module, make_patches in _PATCHES:
            stack.enter_context(patched_on_import(module, make_patches))
        yield
