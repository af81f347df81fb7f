"""Triton's `CompiledKernel` for an emulated build. It asks the real compiler for what it lacks."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opstrata.emulator._analysis.assembly import usage
from opstrata.emulator._analysis.limits import OnChip, exceeded_limit, exceeded_on_chip
from opstrata.emulator._analysis.on_chip_bound import on_chip_bound
from opstrata.emulator._base import gpus
from opstrata.emulator._base.findings import Unsupported
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._ir.parser import parse_module
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._triton.backend import real_compiler
from opstrata.emulator._triton.later_stages import on_chip_memory
from opstrata.emulator._triton.launcher import Launcher
from opstrata.emulator._triton.package import Triton
from opstrata.platforms import Platform

_thread = threading.local()


@contextmanager
def without_real_build() -> Iterator[None]:
    """Within the block a kernel's registers, spills and shared memory are 0, and cost no build.

    It is for a caller that reads them from every kernel, and only notes them down.
    """
    _thread.has_no_usage = True
    try:
        yield
    finally:
        _thread.has_no_usage = False


def _has_no_usage() -> bool:
    return getattr(_thread, "has_no_usage", False)


def compiled_kernel_patch(triton: Triton) -> Patch:
    """The class stays what it is, since others import it. Emulated instances become a subclass."""
    real_init = triton.compiler.CompiledKernel.__init__

    def init(kernel: Any, *args: Any, **kwargs: Any) -> None:
        real_init(kernel, *args, **kwargs)
        if getattr(kernel.metadata, "is_emulated", False):
            kernel.__class__ = _emulated_class(triton)
            kernel.become_emulated()

    return triton.compiler.CompiledKernel, "__init__", init


@functools.cache
def _emulated_class(triton: Triton) -> type:
    return type(
        "CompiledKernel", (EmulatedKernel, triton.compiler.CompiledKernel), {"triton": triton}
    )


class EmulatedKernel:
    """What is mixed into Triton's class. `kernel`, its binary, is the IR for the emulator."""

    triton: Triton
    src: Any
    metadata: Any
    asm: Mapping[str, Any]
    kernel: bytes
    name: str
    hash: str

    def become_emulated(self) -> None:
        self.emulated_metadata = self.metadata
        # Both refer back to this kernel, which Triton's caches keep for good anyway.
        self.metadata = _lazy_metadata(self.metadata, lambda: self.real.metadata)
        stages = ("source",) if self.metadata.has_descriptors else ("source", "ttir")
        known = {stage: self.asm[stage] for stage in stages if stage in self.asm}
        self._source = known.get("source")
        self.asm = _LazyAssembly(known, lambda: self.real.asm)
        self._run: Any = None

    @property
    def options(self) -> dict[str, Any]:
        """Triton takes its own options from these, and ignores the rest."""
        return {
            name: _with_tuples(value) for name, value in self.emulated_metadata._asdict().items()
        }

    @functools.cached_property
    def real(self) -> Any:
        """The same kernel, built for the GPU."""
        source = str(self.src.path) if hasattr(self.src, "path") else self.src
        with real_compiler():
            return self.triton.compiler.compile(source, self.emulated_metadata.target, self.options)

    def require_fit(self, platform: Platform) -> None:
        """Raise what Triton would, if the kernel does not compile or is too large for the GPU."""
        if limit := exceeded_limit(self.real, platform):
            raise self.triton.errors.OutOfResources(limit.needed, limit.most, limit.resource)

    @property
    def n_regs(self) -> int:
        return 0 if _has_no_usage() else usage(self.real).registers

    @property
    def n_spills(self) -> int:
        return 0 if _has_no_usage() else usage(self.real).spill_bytes // 4

    @property
    def n_max_threads(self) -> int:
        return gpus.MOST_THREADS

    @property
    def run(self) -> Any:
        self._init_handles()
        return self._run

    def _init_handles(self) -> None:
        """Where Triton would load the binary."""
        facts = self.emulated_metadata
        threads = facts.num_warps * facts.target.warp_size
        if threads > gpus.MOST_THREADS:
            raise self.triton.errors.OutOfResources(threads, gpus.MOST_THREADS, "threads")
        if self._run is None:
            self._require_room_on_chip()
            self._run = Launcher(self)
            self.function = id(self)  # The driver's handle, which launch hooks are given.

    def _require_room_on_chip(self) -> None:
        """The real compiler is asked only if a cheap bound says that it may not fit."""
        session = current_session()
        if session is None or not self.kernel:
            return
        platform, bound = session.gpu.platform, self._on_chip_bound()
        if bound is None or not exceeded_on_chip(bound, platform):
            return
        if limit := exceeded_on_chip(self._on_chip_memory(), platform):
            raise self.triton.errors.OutOfResources(limit.needed, limit.most, limit.resource)

    def _on_chip_bound(self) -> OnChip | None:
        facts = self.emulated_metadata
        try:
            module = parse_module(self.kernel.decode())
        except Unsupported:  # The launch will say so.
            return None
        threads = facts.num_warps * facts.target.warp_size
        has_tensor_memory = facts.target.backend == "cuda" and 100 <= facts.target.arch < 120
        bound = on_chip_bound(
            module, threads, facts.num_stages, facts.has_descriptors, has_tensor_memory
        )
        asked_for = getattr(facts, "min_shared_mem", None) or 0
        return bound._replace(shared_bytes=max(bound.shared_bytes, asked_for))

    def _on_chip_memory(self) -> OnChip:
        if self._source is None:
            real = self.real.metadata
            return OnChip(real.shared, getattr(real, "tmem_size", 0) or 0)
        target = self.emulated_metadata.target
        return on_chip_memory(self.triton, self.hash, self._source, target, self.options)


def _with_tuples(value: Any) -> Any:
    """Metadata has been through JSON, which has only lists."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _lazy_metadata(known: Any, real: Callable[[], Any]) -> Any:
    class KernelMetadata(type(known)):  # type: ignore[misc]
        @property
        def shared(self) -> int:
            return 0 if _has_no_usage() else int(real().shared)

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or _has_no_usage():
                raise AttributeError(name)
            return getattr(real(), name)

    return KernelMetadata(*known)


class _LazyAssembly(Mapping[str, Any]):
    """The front end's stages are at hand. Any other needs the real build."""

    def __init__(self, known: Mapping[str, Any], real: Callable[[], Mapping[str, Any]]) -> None:
        self._known, self._real = known, real

    def __getitem__(self, stage: str) -> Any:
        return self._known[stage] if stage in self._known else self._real()[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self._real())

    def __len__(self) -> int:
        return len(self._real())
