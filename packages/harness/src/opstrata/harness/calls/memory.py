"""Refuse a case that cannot fit, before anything is allocated."""

import os
from pathlib import Path

import torch

from opstrata.harness.calls.case import TimedCase
from opstrata.harness.calls.specs import spec_of
from opstrata.harness.nesting import tensors_in

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def too_large(case: TimedCase, device: torch.device) -> str | None:
    """What the case needs and the device has, if that is too little."""
    if case.outline is None:
        return None
    tensors = list(tensors_in(case.outline))
    held = sum(spec_of(tensor).span * tensor.element_size() for tensor in tensors)
    # Three sets of tensors, and the float64 temporaries of the reference that judges them.
    needed = 3 * held + 32 * max((tensor.numel() for tensor in tensors), default=0)
    available = _available(device)
    if available is None or needed <= available:
        return None
    return (
        f"{case} needs about {needed / 2**30:,.1f} GiB to check and time ({held / 2**30:,.1f} GiB "
        f"of tensors), and {device} has {available / 2**30:,.1f} GiB"
    )


def _available(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
