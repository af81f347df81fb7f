"""Keep what is compiled for an emulated GPU from any other GPU, on disk and in this process."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from opstrata.emulator._base.cache import cache_folder, ensure_file
from opstrata.emulator._base.imports import on_import
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import current_runtime

_MARK = "emulated"
# Functions that remember facts of the GPU, by module.
_FACTS = {
    "torch._dynamo.variables.user_defined": ("UserDefinedClassVariable._in_graph_classes",),
    "torch._inductor.codecache": ("CacheBase.get_system", "CacheBase.get_local_cache_path"),
    "torch._inductor.runtime.hints": ("DeviceProperties.create",),
    "torch._inductor.utils": (
        "get_device_tflops",
        "get_gpu_dram_gbps",
        "get_gpu_type",
        "get_max_num_sms",
        "is_big_gpu",
    ),
}

# What Dynamo has compiled since the GPU last changed.
_compiled: list[CodeType] = []


def cache_variables() -> dict[str, str | None]:
    """Inductor sets the second for good if it is not set, and so that is put back too."""
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder("inductor")),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR"),
    }


def key_patches(codecache: Any) -> list[Patch]:
    """A program may name its own folder, a server or a file, so the keys differ as well.

    `torch_key` is in that of each graph, tuned config and saved artifact, and in vLLM's own.
    """
    torch_key, get_system = codecache.torch_key, codecache.CacheBase.get_system

    @functools.wraps(torch_key)
    def marked_key() -> bytes:
        key: bytes = torch_key()
        return key if current_runtime() is None else hashlib.sha256(key + _MARK.encode()).digest()

    def marked_system() -> dict[str, Any]:
        system = get_system()
        return {**system, "hash": f"{_MARK}-{system['hash']}"}

    marked_system.cache_clear = get_system.cache_clear  # type: ignore[attr-defined]
    return [
        (codecache, "torch_key", marked_key),
        (codecache.CacheBase, "get_system", staticmethod(marked_system)),
    ]


def source_patches(codecache: Any) -> list[Patch]:
    """Inductor takes a source file that has the right name to be whole."""
    write = codecache.write

    def write_again_if_damaged(content: str | bytes, *args: Any, **kwargs: Any) -> Any:
        name, path = write(content, *args, **kwargs)
        ensure_file(Path(path), content.encode() if isinstance(content, str) else content)
        return name, path

    return [(codecache, "write", write_again_if_damaged)]


def graph_source_patches(output_code: Any) -> list[Patch]:
    """The same, for the source of a graph that comes from its cache."""
    write = output_code.CompiledFxGraph.write_to_disk

    def write_again_if_damaged(graph: Any) -> str:
        path: str = write(graph)
        ensure_file(Path(path), graph.source_code.encode())
        return path

    return [(output_code.CompiledFxGraph, "write_to_disk", write_again_if_damaged)]


def package_patches(package: Any) -> list[Patch]:
    """A function that `aot_compile` has saved is refused where this differs."""
    initialise = package.SystemInfo.__init__

    def initialise_marked(system: Any, *args: Any, **kwargs: Any) -> None:
        initialise(system, *args, **kwargs)
        vars(system)["torch_version"] = f"{system.torch_version} ({_MARK})"  # It is frozen.

    return [(package.SystemInfo, "__init__", initialise_marked)]


@contextmanager
def noting_compiled_code() -> Iterator[None]:
    def note(code: CodeType, compiled: CodeType) -> None:
        _compiled.append(code)

    with ExitStack() as stack:

        def hook(convert_frame: Any) -> None:
            stack.callback(convert_frame.register_bytecode_hook(note).remove)

        stack.enter_context(on_import("torch._dynamo.convert_frame", hook))
        yield


def forget_real_gpus_code() -> None:
    """Dynamo's guards cannot tell a real GPU's tensors from emulated ones."""
    if "torch._dynamo" in sys.modules and torch.cuda.is_initialized():
        torch.compiler.reset()


def forget_compiled() -> None:
    """As the GPU is about to change. Code that was compiled with no emulated GPU stays."""
    if not _compiled:
        return
    while _compiled:
        torch._C._dynamo.eval_frame.reset_code(_compiled.pop())
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
    if utils := sys.modules.get("torch._inductor.utils"):
        utils.clear_caches()


def forget_facts() -> None:
    """Once the GPU has changed: drop what the compiler has remembered of the one before."""
    for module, paths in _FACTS.items():
        for path in paths:
            found: Any = sys.modules.get(module)
            for name in (*path.split("."), "cache_clear"):
                found = getattr(found, name, None)
            if found is not None:
                found()
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        interfaces.caching_worker_device_properties.pop("cuda", None)
        _rebind(interfaces.CudaInterface)


def _rebind(interface: Any) -> None:
    """It took these from torch.cuda when it was imported, be that inside a block or outside."""
    interface.Stream, interface.Event = torch.cuda.Stream, torch.cuda.Event
    interface.exchange_device = staticmethod(torch.cuda._exchange_device)
    interface.maybe_exchange_device = staticmethod(torch.cuda._maybe_exchange_device)
    raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    interface.get_raw_stream = staticmethod(raw_stream)
