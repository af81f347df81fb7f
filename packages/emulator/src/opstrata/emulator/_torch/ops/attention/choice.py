"""Have `torch.backends.cuda` say which attention kernels fit a call, as attention.h decides it."""

import functools
from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._torch.cuda import while_emulating

# By the name of each backend: the word in its switch, and the binding that says whether it fits.
_BACKENDS = {
    "FLASH_ATTENTION": ("flash", "_can_use_flash_attention"),
    "EFFICIENT_ATTENTION": ("mem_efficient", "_can_use_mem_efficient_attention"),
    "CUDNN_ATTENTION": ("cudnn", "_can_use_cudnn_attention"),
}


def patches() -> list[Patch]:
    found = [while_emulating(torch._C, "_is_flash_attention_available", lambda: True)]
    for backend, (_, binding) in _BACKENDS.items():
        found.append(while_emulating(torch._C, binding, functools.partial(_can_use, backend)))
    return found


def _can_use(name: str, call: Any, debug: bool = False) -> bool:
    """Whether it is enabled, and would be chosen if no other were."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    is_enabled = getattr(torch.backends.cuda, f"{_BACKENDS[name][0]}_sdp_enabled")
    if not is_enabled() or not call.query.is_cuda:
        return False
    backend = getattr(SDPBackend, name)
    # By its key, since a fake tensor would otherwise get the meta kernel's answer.
    choose = functools.partial(
        torch.ops.aten._fused_sdp_choice.default._op_dk, torch._C.DispatchKey.CUDA
    )
    operands = call.query, call.key, call.value, call.attn_mask
    try:
        with sdpa_kernel(backend):
            chosen = choose(*operands, call.dropout, call.is_causal, enable_gqa=call.enable_gqa)
    except RuntimeError:  # No kernel is available.
        return False
    return bool(chosen == backend.value)
