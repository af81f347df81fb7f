"""How one tensor's values are stored: the element type, and the scales that go with it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

FP4_FORMATS = ("mxfp4", "nvfp4")

_OCP_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8 = (*_OCP_FP8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FP4 = (torch.uint8, torch.float4_e2m1fn_x2)
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)


class _Rules(NamedTuple):
    elements: tuple[torch.dtype, ...]
    scales: tuple[torch.dtype, ...]  # the usual one first
    block: int | None  # where a standard fixes it


_SCALED = {
    "scaled-fp8": _Rules(_FP8, (torch.float32, torch.float16, torch.bfloat16, _E8M0[0]), None),
    "mxfp8": _Rules(_OCP_FP8, _E8M0, 32),
    "mxfp4": _Rules(_FP4, _E8M0, 32),
    "nvfp4": _Rules(_FP4, (torch.float8_e4m3fn, torch.uint8, torch.float32), 16),
}


@dataclass(frozen=True)
class ScaleFormat:
    """How a quantised tensor's scales are stored. A malformed one raises ValueError or TypeError.

    Attributes:
        storage_dtype: The scales' dtype.
        granularity: One scale for the "tensor", for each "channel" (a row or a column), or for each
            "block".
        block_shape: For "block", its sizes in the last dimensions. One at an edge may be smaller.
    """

    storage_dtype: torch.dtype
    granularity: str
    block_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        _check_dtype(self.storage_dtype)
        _check_choice("granularity", self.granularity, ("tensor", "channel", "block"))
        block = self.block_shape
        if self.granularity != "block":
            if block is not None:
                raise ValueError(
                    f"block_shape goes with granularity 'block', not {self.granularity!r}"
                )
        elif isinstance(block, Sequence) and block and all(type(n) is int and n > 0 for n in block):
            object.__setattr__(self, "block_shape", tuple(block))
        else:
            raise ValueError(f"block_shape must be positive sizes such as (1, 128), got {block!r}")

    def __str__(self) -> str:
        block = f"{'x'.join(map(str, self.block_shape))} " if self.block_shape else ""
        return f"{short(self.storage_dtype)} scale per {block}{self.granularity}"


@dataclass(frozen=True)
class TensorFormat:
    """How one tensor is stored. A malformed one raises ValueError or TypeError.

    Attributes:
        storage_dtype: The dtype of its data.
        format: "dense", "scaled-fp8", "mxfp8", "mxfp4" or "nvfp4".
        scale: Needed for scaled-fp8. The last three take their standard's when none is given.
    """

    storage_dtype: torch.dtype
    format: str = "dense"
    scale: ScaleFormat | None = None

    def __post_init__(self) -> None:
        _check_dtype(self.storage_dtype)
        _check_choice("format", self.format, ("dense", *_SCALED))
        if not isinstance(self.scale, ScaleFormat | None):
            raise TypeError(f"scale must be a ScaleFormat or None, got {self.scale!r}")
        if self.format == "dense":
            if self.scale is not None:
                raise ValueError("a dense format has no scale; name a format such as 'scaled-fp8'")
            return
        elements, scales, block = _SCALED[self.format]
        _check_choice(f"the storage_dtype of {self.format}", self.storage_dtype, elements)
        if self.scale is None and block is None:
            raise ValueError(
                f"{self.format} needs a scale, such as ScaleFormat(torch.float32, 'channel')"
            )
        scale = self.scale or ScaleFormat(scales[0], "block", (block or 1,))
        _check_choice(f"the scale's storage_dtype in {self.format}", scale.storage_dtype, scales)
        if block is not None:
            if scale.block_shape not in ((block,), (1, block)):
                raise ValueError(f"{self.format} needs block_shape ({block},), got a {scale}")
            # Both spellings mean the same storage, so they must compare equal.
            object.__setattr__(self, "scale", ScaleFormat(scale.storage_dtype, "block", (block,)))

    def __str__(self) -> str:
        dtype = short(self.storage_dtype)
        return dtype if self.scale is None else f"{self.format}[{dtype}, {self.scale}]"


def tensor_format(
    format: str, storage_dtype: torch.dtype, *, scale: ScaleFormat | None = None
) -> TensorFormat:
    """A `TensorFormat`, from the arguments and the names of formats that TokenSpeed uses.

    TokenSpeed says "mxfp8" for fp8 with any block scale, such as a float32 for each 128x128.
    Where that is not the MX standard's scale, the result is the "scaled-fp8" format with it.

    Args:
        format: "dense", "scaled-fp8", "mxfp8", "mxfp4" or "nvfp4".
        storage_dtype: The dtype of the data.
        scale: How the scales are stored.

    Raises:
        TypeError: `storage_dtype` is no dtype, or `scale` is no `ScaleFormat`.
        ValueError: The format has no such dtype or scale.
    """
    if format == "mxfp8" and isinstance(scale, ScaleFormat) and scale.granularity == "block":
        is_standard = scale.storage_dtype in _E8M0 and scale.block_shape in ((32,), (1, 32))
        if not is_standard:
            format = "scaled-fp8"
    return TensorFormat(storage_dtype, format, scale)


def dense_tensor_format(storage_dtype: torch.dtype) -> TensorFormat:
    """The format of a tensor of `storage_dtype` with no scale. Raises TypeError for no dtype."""
    return TensorFormat(storage_dtype)


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"storage_dtype must be a torch.dtype, got {dtype!r}")


def _check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}; got {value!r}")


MXFP8_BLOCK_SCALE = ScaleFormat(torch.float8_e8m0fnu, "block", (1, 32))
"""The scale of the OCP MX formats: a power of two for each 32 elements of a row."""
