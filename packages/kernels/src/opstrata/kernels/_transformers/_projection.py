"""The gate and up projections side by side, as the gated activations take them."""

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from opstrata.platforms import get_platform


def gate_and_up(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """Both projections side by side. Where it pays, each is written in place, to save a copy."""
    size = x.shape[-1]  # Not an int while it is traced.
    if type(size) is int and not (
        torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
    ):
        with suppress(RuntimeError):  # vmap has no out=, and a real fault is raised again below.
            if x.numel() > size:
                return _of_many_tokens(x, gate, up)
            if _mkl_on_amd() and x.is_cpu and x.dtype is torch.float32 and x.numel():
                return _of_one_token(x, gate, up)
    return torch.cat([functional.linear(x, gate), functional.linear(x, up)], -1)


def _of_many_tokens(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    rows, width = x.reshape(-1, x.shape[-1]), gate.shape[0]
    both = x.new_empty(rows.shape[0], 2 * width)
    torch.mm(rows, gate.t(), out=both[:, :width])
    torch.mm(rows, up.t(), out=both[:, width:])
    return both.view(*x.shape[:-1], 2 * width)


def _of_one_token(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """As a batch, with a slice for each thread."""
    width, size = gate.shape
    slices = torch.get_num_threads()
    alike = up.shape == gate.shape and x.shape[-1] == size
    if width % slices or not (alike and gate.is_contiguous() and up.is_contiguous()):
        return torch.cat([functional.linear(x, gate), functional.linear(x, up)], -1)
    rows, both = width // slices, x.new_empty((*x.shape[:-1], 2 * width))
    token = x.as_strided((slices, 1, size), (0, size, x.stride(-1)))
    for start, weight in ((0, gate), (width, up)):
        columns = weight.as_strided((slices, size, rows), (rows * size, 1, size))
        torch.bmm(token, columns, out=both.as_strided((slices, 1, rows), (rows, rows, 1), start))
    return both


@cache
def _mkl_on_amd() -> bool:
    """There, MKL multiplies a single token on one thread."""
    return bool(torch.backends.mkl.is_available()) and "AMD" in get_platform("cpu").name
