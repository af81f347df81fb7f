"""Make Triton's `compile` stop after the front end, with the IR in place of a binary."""

import functools
import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import current_session
from opstrata.emulator._triton.descriptors import add_checks_of_tma
from opstrata.emulator._triton.own_cache import own_cache
from opstrata.emulator._triton.package import Triton

# Part of the cache's key. It goes up when what an emulated build holds changes.
_FORMAT = 3
# MLIR prints a module in its generic form if it is invalid, and an attribute with no dialect in
# its name makes it so. Triton's bindings have no option that asks for that form.
INVALID_ATTRIBUTE = "generic"

_thread = threading.local()


@contextmanager
def real_compiler() -> Iterator[None]:
    """Within the block, this thread's builds go all the way, as they would on a GPU."""
    before, _thread.is_real = getattr(_thread, "is_real", False), True
    try:
        yield
    finally:
        _thread.is_real = before


def is_emulating() -> bool:
    return current_session() is not None and not getattr(_thread, "is_real", False)


def compiler_patches(triton: Triton) -> list[Patch]:
    """`compile` looks each of these up in its own module at each call."""
    make_backend = triton.compiler.make_backend
    get_cache_key = triton.compiler.get_cache_key
    triton_key = triton.module("runtime.cache").triton_key
    get_cache_manager = triton.compiler.get_cache_manager

    def make_emulated_backend(target: Any) -> Any:
        backend = make_backend(target)
        real_class: Any = type(backend)
        return _emulated_backend(triton, real_class)(target) if is_emulating() else backend

    def get_key_with_file(source: Any, *args: Any, **kwargs: Any) -> str:
        """The IR names its source file, and Triton's key is the same for a copy of that file."""
        key: str = get_cache_key(source, *args, **kwargs)
        if is_emulating() and hasattr(source, "fn"):
            return f"{key}-{source.fn.fn.__code__.co_filename}"
        return key

    def get_release_key() -> str:
        return _release_key(triton) if is_emulating() else str(triton_key())

    def get_own_cache_manager(key: str) -> Any:
        return get_cache_manager(key) if current_session() is None else own_cache(triton, key)

    return [
        (triton.compiler, "make_backend", make_emulated_backend),
        (triton.compiler, "get_cache_key", get_key_with_file),
        (triton.module("runtime.cache"), "triton_key", get_release_key),
        (triton.compiler, "get_cache_manager", get_own_cache_manager),
    ]


@functools.cache
def _release_key(triton: Triton) -> str:
    """Changes with Triton's files. Triton's own key hashes them all, which takes half a second."""
    root = Path(triton.language_folder).parent
    files = sorted([*root.glob("_C/*.so"), *root.rglob("*.py")])
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


@functools.cache
def _emulated_backend(triton: Triton, real: Any) -> Any:
    class EmulatedBackend(real):  # type: ignore[misc]
        def hash(self) -> str:
            return f"emulated {_FORMAT} {triton.name} {self.target}"

        def add_stages(self, stages: dict[str, Any], options: Any, language: Any) -> None:
            real_stages: dict[str, Any] = {}
            super().add_stages(real_stages, options, language)
            first = next(iter(real_stages))
            stages[first] = _unchanged
            if first == "ttir":
                stages[first] = functools.partial(_without_descriptors, triton, real_stages[first])
            stages["ttgir"] = _unchanged  # `compile` may be given a file that starts here.
            stages[self.binary_ext] = functools.partial(_as_binary, triton)

    return EmulatedBackend


def _unchanged(module: Any, metadata: dict[str, Any]) -> Any:
    return module


def _without_descriptors(triton: Triton, stage: Any, module: Any, metadata: dict[str, Any]) -> Any:
    """Tensor descriptors become pointers, as Triton makes them for a GPU that has no TMA."""
    if "!tt.tensordesc" in module.str_nodebug():
        passes = triton.native.passes
        triton.run_pass(passes.common.add_inliner, module)
        metadata["has_descriptors"] = True
        metadata["descriptors_made"] = module.str_nodebug().count("tt.make_tensor_descriptor ")
        if metadata["target"].backend == "cuda" and metadata["target"].arch >= 90:
            add_checks_of_tma(triton, module, metadata["target"].arch)
        triton.run_pass(passes.ttir.add_rewrite_tensor_descriptor_to_pointer, module)
    return stage(module, metadata)


def _as_binary(triton: Triton, module: Any, metadata: dict[str, Any]) -> bytes:
    """The IR as the emulator reads it. Empty for Gluon and other IR that has layouts already."""
    defaults = {"cluster_dims": (1, 1, 1), "has_descriptors": False, "descriptors_made": 0}
    metadata.update(
        defaults | metadata, name=module.get_entry_func_name(), shared=0, is_emulated=True
    )
    if module.get_int_attr("ttg.num-warps") is not None:
        return b""
    _do_what_changes_results(triton, module, metadata["target"])
    module.set_attr(INVALID_ATTRIBUTE, triton.native.ir.builder(module.context).get_bool_attr(True))
    return str(module.str()).encode()


def _do_what_changes_results(triton: Triton, module: Any, target: Any) -> None:
    """Two of the compiler's later passes, which need no layouts."""
    passes, has_tf32 = triton.native.passes, target.backend == "cuda" and target.arch >= 80
    # It spells a dot in tf32x3, bf16x3 or bf16x6 as several.
    triton.run_pass(lambda manager: passes.ttgpuir.add_f32_dot_tc(manager, has_tf32), module)
    # A product that leaves its loop is not fused with a sum inside.
    triton.run_pass(passes.common.add_licm, module)
