"""Which elements share a scale, and whether given tensors are laid out as a format says."""

from collections.abc import Sequence

import torch

from opstrata.signatures._formats import FP4_FORMATS, ScaleFormat, TensorFormat, short

# For each dimension, how many elements share a scale. None means the whole dimension.
Tiling = tuple[int | None, ...]


def tilings(scale: ScaleFormat, ndim: int) -> list[Tiling]:
    """The ways that scales may cover a tensor of this rank, rows before columns."""
    if scale.granularity == "tensor":
        return [(None,) * ndim]
    tails: list[Tiling] = [(None,), (None, 1)] if scale.block_shape is None else [scale.block_shape]
    # Leading ones say nothing, so (1, 128) also covers a vector.
    fitting = [tail for tail in tails if ndim and all(size == 1 for size in tail[:-ndim])]
    return [((1,) * ndim + tail)[-ndim:] for tail in fitting]


def scale_shape(shape: Sequence[int], tiling: Tiling) -> list[int]:
    pairs = zip(shape, tiling, strict=True)
    return [1 if block is None else (size + block - 1) // block for size, block in pairs]


def mismatch(
    format: TensorFormat, data: object, scale: object, data_name: str, scale_name: str
) -> str | None:
    """How the two tensors differ from the format, or None. No value is read."""
    if not isinstance(data, torch.Tensor):
        return f"{data_name} is {type(data).__name__}, expected a tensor of {format}"
    if data.dtype != format.storage_dtype:
        return f"{data_name} is {short(data.dtype)}, expected {format}"
    expected = format.scale
    if expected is None:
        return None
    if not isinstance(scale, torch.Tensor):
        found = "missing" if scale is None else type(scale).__name__
        return f"{scale_name} is {found}, expected a tensor with a {expected} of {data_name}"
    if scale.dtype != expected.storage_dtype:
        return f"{scale_name} is {short(scale.dtype)}, expected {short(expected.storage_dtype)}"
    shape = list(data.shape)
    if shape and format.format in FP4_FORMATS:
        shape[-1] *= 2
    allowed = [scale_shape(shape, tiling) for tiling in tilings(expected, len(shape))]
    if not allowed:
        return f"{data_name} has shape {shape}, too few dimensions for a {expected}"
    per_tensor = expected.granularity == "tensor"
    if scale.numel() == 1 if per_tensor else list(scale.shape) in allowed:
        return None
    wanted = "one element" if per_tensor else " or ".join(map(str, allowed))
    return (
        f"{scale_name} has shape {list(scale.shape)}, expected {wanted} "
        f"for a {expected} of {data_name} {shape}"
    )
