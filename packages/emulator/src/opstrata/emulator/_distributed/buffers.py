"""Which tensors ProcessGroupNCCL takes. It refuses the others in these words."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from opstrata.emulator._distributed.regions import Region

_LACKED = {
    torch.int16: "Short",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def only(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise RuntimeError("Expecting one tensor only but got multiple")
    return tensors[0]


def copied(tensor: Tensor) -> Region:
    """For a tensor that torch copies to or from NCCL's buffer, and so may have any strides."""
    if not tensor.is_cuda or tensor.layout != torch.strided:
        raise ValueError("Tensors must be CUDA and dense")
    if name := _LACKED.get(tensor.dtype):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")
    return Region.of(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


def contiguous(tensor: Tensor) -> Region:
    """NCCL is given its address, and so sees its elements in the order of memory."""
    region = copied(tensor)
    if not _is_contiguous(tensor):
        raise ValueError("Tensors must be contiguous")
    return region.part(0, region.numel)


def dense(tensor: Tensor, what: str = "Tensors") -> Region:
    """Likewise, where torch lets a transposed tensor pass."""
    region = copied(tensor)
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not tensor.is_contiguous() and not tensor.permute(by_stride).is_contiguous():
        raise ValueError(f"{what} must be non-overlapping and dense")
    return region.part(0, region.numel)


def point_to_point(tensor: Tensor) -> Region:
    region = dense(tensor, "Tensors for P2P")
    if not _is_contiguous(tensor):
        warnings.warn(
            "Detected non-contiguous tensor in P2P operations. It is user responsibility to "
            "guarantee that source and destination tensors have the same contiguity format.",
            stacklevel=1,
        )
    return region


def _is_contiguous(tensor: Tensor) -> bool:
    return any(tensor.is_contiguous(memory_format=each) for each in _FORMATS)
