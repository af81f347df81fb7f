"""What several of the built-in presets are made of. No body reads a value on the host."""

import functools
import sys
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

from opstrata.emulator._torch.runtime import view_on_gpu

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def can_import(package: str) -> bool:
    """A program's own stub counts. `find_spec` raises for one, since it has no spec."""
    return sys.modules.get(package) is not None or find_spec(package) is not None


def weak_ref_tensor(x: Tensor) -> Tensor:
    return view_on_gpu(x, x.device.index)


def align_to_blocks(
    chosen: Tensor,
    experts: range,
    block: int,
    slots: Tensor,
    block_experts: Tensor,
    slots_used: Tensor,
) -> None:
    """Sort the choices by expert, and pad each expert's to whole blocks.

    A choice of none of `experts` is left out. An empty slot holds the number of choices, and the
    expert of an empty block is -1.
    """
    arange = functools.partial(torch.arange, device=chosen.device)
    in_order, choices = chosen.flatten().long().sort(stable=True)
    bounds = torch.searchsorted(in_order, arange(experts.start, experts.stop + 1))
    counts = bounds.diff()
    padded = (counts + block - 1) // block * block
    ends = padded.cumsum(0)

    # Each slot finds its expert, and then its rank among that expert's choices.
    places, empty = arange(len(slots)), len(choices)
    owners = torch.searchsorted(ends, places, right=True).clamp_(max=len(experts) - 1)
    ranks = places - (ends - padded)[owners]
    sources = torch.where(ranks < counts[owners], bounds[owners] + ranks, empty)
    slots.copy_(functional.pad(choices, (0, 1), value=empty)[sources])

    owners = torch.searchsorted(ends, arange(len(block_experts)) * block, right=True)
    block_experts.copy_(torch.where(owners < len(experts), owners + experts.start, -1))
    slots_used.copy_(ends[-1:])
