"""Finding out what a device is. Nothing here starts CUDA or HIP."""

import contextlib
import functools
import importlib.util
import os

import torch

from opstrata.platforms._detection import amd, nvidia
from opstrata.platforms._gpus import amd_gpu, nvidia_gpu
from opstrata.platforms._platform import KINDS, Platform
from opstrata.platforms._plugins import plugin_platforms
from opstrata.platforms._spelling import unknown

_VECTOR_FEATURES = ("sse", "ssse", "avx", "amx", "fma", "f16c", "neon", "sve", "sme", "i8mm", "dot")
gpus_are_emulated = False  # The emulator sets this while it answers for them.


def accelerator() -> Platform:
    """A plugin's device, else the current GPU or other accelerator, else the CPU."""
    for platform in plugin_platforms().values():
        return platform
    return _gpu(None) or _other_accelerator() or cpu()


def platform_of(device: str | torch.device) -> Platform:
    device_type, index = _parsed(device)
    if device_type == "meta":
        return accelerator()
    if device_type == "cpu":
        found = cpu()
    elif device_type in ("cuda", "hip"):
        # Fake tensors may name a GPU on a machine that has none.
        found = _gpu(index) or Platform("hip" if torch.version.hip else device_type)
    else:
        found = _other(device_type)
    plugins = plugin_platforms().values()
    return next((each for each in plugins if each.dispatch_key == found.dispatch_key), found)


@functools.cache
def cpu() -> Platform:
    facts = torch.cpu.get_capabilities()
    present = {name for name, value in facts.items() if value is True}
    features = {name for name in present if name.startswith(_VECTOR_FEATURES)}
    if present & {"avx512_bf16", "amx_bf16", "bf16"}:
        features.add("bf16")
    memory = None
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Platform(
        "cpu",
        facts.get("cpu_name", ""),
        features=features,
        memory_bytes=memory,
        multiprocessors=facts.get("num_physical_cores") or os.cpu_count(),
        l2_bytes=facts.get("l2_cache_size") or None,
    )


def _parsed(device: str | torch.device) -> tuple[str, int | None]:
    if isinstance(device, torch.device):
        return device.type, device.index
    if not isinstance(device, str):
        raise TypeError(f"device must be a string, a torch.device or None, got {device!r}")
    # torch rejects the names of some kinds until their own package has been imported.
    name, colon, index = device.partition(":")
    if name in KINDS and (not colon or index.isdecimal()):
        return name, int(index) if colon else None
    try:
        return _parsed(torch.device(device))
    except RuntimeError:
        error = unknown("device", device, (*KINDS, "meta"))
        raise ValueError(f"{error}. For a named device such as h100, use use_platform") from None


def _gpu(index: int | None) -> Platform | None:
    if not (torch.version.hip or torch.version.cuda):
        return None
    if torch.cuda.is_initialized():
        gpus = _started_gpus()
        index = torch.cuda.current_device() if index is None else index
    else:
        # A worker often narrows the variables after its parent has asked, so they key the cache.
        gpus = _unstarted_gpus(*map(os.environ.get, amd.VARIABLES + nvidia.VARIABLES))
        index = index or 0
    if gpus and index >= len(gpus):
        raise ValueError(f"there is no device cuda:{index}: this process sees {len(gpus)} GPU(s)")
    return gpus[index] if gpus else None


@functools.cache
def _unstarted_gpus(*variables: str | None) -> list[Platform]:
    return amd.visible_gpus() if torch.version.hip else nvidia.visible_gpus()


@functools.cache
def _started_gpus() -> list[Platform]:
    gpus = []
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        sizes = gpu.total_memory, gpu.multi_processor_count, gpu.L2_cache_size
        if torch.version.hip:
            gpus.append(amd_gpu(gpu.name, gpu.gcnArchName.partition(":")[0], *sizes))
        else:
            gpus.append(nvidia_gpu(gpu.name, (gpu.major, gpu.minor), *sizes))
    return gpus


def _other_accelerator() -> Platform | None:
    # Not cached: importing a backend's package, such as torch_npu, changes torch's answer.
    built_for = torch.accelerator.current_accelerator()
    if built_for is not None and built_for.type != "cuda" and _is_available(built_for.type):
        return _other(built_for.type)
    return _other("tpu") if _has_tpu() else None


@functools.cache
def _is_available(device_type: str) -> bool:
    return bool(torch.get_device_module(device_type).is_available())


@functools.cache
def _has_tpu() -> bool:
    """As torch_xla chooses, without importing it: that would claim the chips."""
    if importlib.util.find_spec("torch_xla") is None:
        return False
    if "PJRT_DEVICE" in os.environ:
        return os.environ["PJRT_DEVICE"] == "TPU"
    return importlib.util.find_spec("libtpu") is not None


@functools.cache
def _other(device_type: str) -> Platform:
    kind = "tpu" if device_type == "xla" else device_type
    if kind in KINDS:
        return Platform(kind)
    # torch's own backends have a dispatch key of their name; all others share PrivateUse1.
    key = device_type.upper()
    return Platform("oot", device_type, dispatch_key=key if hasattr(torch.DispatchKey, key) else "")
