"""Answer `torch.cuda.memory_allocated`, `mem_get_info` and their kin, and make bare storages."""

from typing import Any

import torch

from opstrata.emulator._base import gpus
from opstrata.emulator._base.patching import Patch
from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._torch.binding import Usage, call_own_op, native
from opstrata.emulator._torch.runtime import runtime


def _usage(device: int) -> Usage:
    usage: Usage = native().memory_usage(runtime().checked(device)).contents
    return usage


def statistics(device: int) -> dict[str, Any]:
    """There is no caching allocator, so only a graph's pool reserves more than is in use."""
    usage = _usage(device)
    allocated = {"current": usage.allocated, "peak": usage.peak_allocated}
    return {
        "allocated_bytes": {"all": allocated},
        "active_bytes": {"all": allocated},
        "requested_bytes": {"all": allocated},
        "reserved_bytes": {"all": {"current": usage.reserved, "peak": usage.peak_reserved}},
        "allocation": {"all": {"current": usage.blocks}},
        "num_alloc_retries": 0,
    }


def reset_peak(device: int) -> None:
    usage = _usage(device)
    usage.peak_allocated, usage.peak_reserved = usage.allocated, usage.reserved


def free_and_total(device: int) -> tuple[int, int]:
    total = gpus.memory_bytes(runtime().platform)
    return max(total - _usage(device).reserved, 0), total


def storage_patches() -> list[Patch]:
    """These methods call CUDA's allocator themselves, and not through the dispatcher."""
    base: Any = torch._C.StorageBase

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda" or "allocator" in kwargs:
            return base.__new__(cls, *args, **kwargs)
        contents = args[0] if args else 0
        with torch._C._DisableTorchDispatch():
            if isinstance(contents, int):
                return torch.empty(contents, dtype=torch.uint8, device=device).untyped_storage()
            return torch.tensor(contents, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.device.type != "cuda" or not storage.resizable():
            base.resize_(storage, size)
            return storage
        call_own_op("resize_storage", storage, size)
        return storage

    def share(*args: Any) -> None:
        raise unsupported("an emulated GPU's memory cannot be shared with another process")

    owner = torch.UntypedStorage
    return [
        (owner, "__new__", staticmethod(new)),
        (owner, "resize_", resize),
        (owner, "_share_cuda_", share),
    ]
