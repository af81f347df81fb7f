"""Conversion to and from each format, in plain torch. Written to be checked against, not timed."""

import math

import torch
from torch import Tensor

from opstrata.signatures._codes import E2M1_MAX, encode_e8m0, pack_e2m1, unpack_e2m1
from opstrata.signatures._formats import FP4_FORMATS, TensorFormat
from opstrata.signatures._layout import Tiling, mismatch, scale_shape, tilings

_NAN_BYTE = 0xFF  # NaN in both E8M0 and E4M3
_E4M3_LEAST, _E4M3_MAX = 2.0**-9, 448.0


def quantize(
    tensor: Tensor, format: TensorFormat, *, tensor_scale: float | Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The tensor's data and scales in this format, fresh and contiguous. Dense has no scales.

    Arithmetic is float32; elements round to nearest even and saturate. The scales have the
    tensor's rank, and "channel" gives one for each row. Infinity and NaN never come back finite:
    in fp8 they affect only their own element, and in fp4 they make their block NaN.
    `tensor_scale` is nvfp4's second level, 1 by default; give `dequantize` the same one.
    """
    outer = _checked("quantize", format, tensor_scale)
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise TypeError(f"quantize: tensor must be a real Tensor, got {tensor!r}")
    if format.scale is None:
        layout = torch.contiguous_format
        return tensor.detach().to(format.storage_dtype, copy=True, memory_format=layout), None
    fp4 = format.format in FP4_FORMATS
    choices = tilings(format.scale, tensor.ndim)
    if not choices:
        raise ValueError(
            f"quantize: shape {list(tensor.shape)} has too few dimensions for {format}"
        )
    if fp4 and tensor.shape[-1] % 2:
        raise ValueError(
            f"quantize: {format.format} packs two elements in a byte, so the last dimension must "
            f"be even, got shape {list(tensor.shape)}; pad it with a zero"
        )
    tiling = choices[0]
    values = tensor.detach().float().contiguous()
    finite = values.isfinite()
    largest = E2M1_MAX if fp4 else torch.finfo(format.storage_dtype).max
    amax = _block_max(values.abs().where(finite, 0), tiling)
    scale = _scale_for(amax / outer, largest, format.format, format.scale.storage_dtype)
    scaled = (values / _spread(scale.float() * outer, tiling, values.shape)).clamp(
        -largest, largest
    )
    if fp4:
        spoilt = _block_max((~finite).float(), tiling) > 0
        scale = scale.view(torch.uint8).masked_fill(spoilt, _NAN_BYTE)
        data = pack_e2m1(scaled).view(format.storage_dtype)
    else:
        # torch's versions differ on what an infinity becomes in a type that has none.
        special = values if format.storage_dtype == torch.float8_e5m2 else math.nan
        data = scaled.where(finite, special).to(format.storage_dtype)
    if format.format == "nvfp4" and format.scale.storage_dtype == torch.float32:
        return data, scale.view(torch.float8_e4m3fn).float()
    return data, scale.view(format.scale.storage_dtype)


def dequantize(
    data: Tensor,
    scale: Tensor | None,
    format: TensorFormat,
    *,
    tensor_scale: float | Tensor | None = None,
) -> Tensor:
    """The values that the data and scales stand for, as float32; dense float64 stays float64.

    Takes whatever a signature of this format accepts, so channel scales may lie along either axis.

    Args:
        data: As `quantize` gives it.
        scale: Its scales, or None for a dense format.
        format: The format of both.
        tensor_scale: nvfp4's one further factor for the whole tensor.

    Raises:
        ValueError: If the tensors are not in that format.
    """
    outer = _checked("dequantize", format, tensor_scale)
    if reason := mismatch(format, data, scale, "data", "scale"):
        raise ValueError(f"dequantize: {reason}")
    if format.scale is None or scale is None:
        if scale is not None:
            raise ValueError(f"dequantize: dense {format} has no scale; pass None")
        return data.to(torch.float64 if data.dtype == torch.float64 else torch.float32, copy=True)
    values = unpack_e2m1(data) if format.format in FP4_FORMATS else data.float()
    if scale.dtype == torch.uint8:
        is_nvfp4 = format.format == "nvfp4"
        scale = scale.view(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu)
    factors = scale.float()
    if format.scale.granularity == "tensor":
        return values * factors.reshape(())
    choices = tilings(format.scale, values.ndim)
    tiling = next(each for each in choices if scale_shape(values.shape, each) == list(scale.shape))
    return values * _spread(factors * outer, tiling, values.shape)


def _checked(
    caller: str, format: TensorFormat, tensor_scale: float | Tensor | None
) -> float | Tensor:
    """Check the arguments that both directions share, and return the second-level scale."""
    if not isinstance(format, TensorFormat):
        raise TypeError(f"{caller}: format must be a TensorFormat, got {format!r}")
    if tensor_scale is None:
        return 1.0
    if format.format != "nvfp4":
        raise ValueError(f"{caller}: only nvfp4 has a tensor_scale, and this is {format.format}")
    if isinstance(tensor_scale, Tensor) and tensor_scale.numel() == 1:
        return tensor_scale.detach().float().reshape(())
    if isinstance(tensor_scale, int | float) and 0 < tensor_scale < math.inf:
        return tensor_scale
    raise ValueError(f"{caller}: tensor_scale must be one positive number, got {tensor_scale!r}")


def _scale_for(amax: Tensor, largest: float, format: str, dtype: torch.dtype) -> Tensor:
    """The scale of each block, from its greatest magnitude and the element type's."""
    if format in ("mxfp8", "mxfp4"):
        # OCP MX, section 6.3: match the two exponents. frexp is exact, where log2 rounds.
        exponent = amax.clamp(min=2.0**-126).frexp().exponent - math.frexp(largest)[1]
        return encode_e8m0(exponent)
    ratio = amax / largest
    if format == "nvfp4":
        return ratio.clamp(_E4M3_LEAST, _E4M3_MAX).to(torch.float8_e4m3fn)
    limits = torch.finfo(dtype)
    # Held low enough that the largest element times its scale is still a finite float32.
    ceiling = min(limits.max, 2.0 ** (128 - math.frexp(largest)[1]))
    ratio = ratio.clamp(limits.tiny, ceiling).where(amax > 0, 1)
    if dtype == torch.float8_e8m0fnu:
        # Rounded up, so that nothing saturates. A fraction of one half is a power of two already.
        fraction, exponent = ratio.frexp()
        return encode_e8m0(exponent - (fraction == 0.5).int())
    return ratio.to(dtype)


def _block_max(magnitudes: Tensor, tiling: Tiling) -> Tensor:
    counts = scale_shape(magnitudes.shape, tiling)
    if magnitudes.numel() == 0:
        return magnitudes.new_zeros(counts)
    for dim, (count, block) in enumerate(zip(counts, tiling, strict=True)):
        if count == 1:
            magnitudes = magnitudes.amax(dim, keepdim=True)
        elif block is not None and block > 1:
            padding = [0, 0] * (len(tiling) - 1 - dim) + [0, -magnitudes.shape[dim] % block]
            padded = torch.nn.functional.pad(magnitudes, padding)
            magnitudes = padded.unflatten(dim, (count, block)).amax(dim + 1)
    return magnitudes


def _spread(scale: Tensor, tiling: Tiling, shape: torch.Size) -> Tensor:
    """The scales, repeated so that they broadcast against the elements."""
    for dim, block in enumerate(tiling):
        if block is not None and block > 1 and scale.shape[dim] != 1:
            scale = scale.repeat_interleave(block, dim).narrow(dim, 0, shape[dim])
    return scale
