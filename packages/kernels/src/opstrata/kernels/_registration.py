"""What the catalogue's kernels declare when they register."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from opstrata.core import Declined, Op
from opstrata.kernels._launching import replayed
from opstrata.platforms import Platform, Requirement, get_platform
from opstrata.signatures import FormatSignature, TensorFormat, format_signatures

Function = Callable[..., Any]

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


class _AnyFp8(Requirement):
    """An MI300X will do too: its fp8 is e4m3fnuz, and Triton converts e4m3fn there."""

    def rejects(self, platform: Platform) -> str | None:
        return None if "fp8_fnuz" in platform.features else super().rejects(platform)


ANY_GPU = Requirement(("cuda", "hip"))
FP8_GPU = _AnyFp8(("cuda", "hip"), features={"fp8"})


def takes_dtype(tensor: Tensor) -> bool | Declined:
    """Whether Triton has this tensor's dtype on its GPU. Only fp8 may be missing."""
    dtype = tensor.dtype
    if dtype is torch.float8_e4m3fnuz and not get_platform(tensor.device).is_hip():
        return Declined("only AMD's GPUs have float8_e4m3fnuz")
    return True


def dense(*roles: str, or_float32: Sequence[str] = ()) -> tuple[FormatSignature, ...]:
    """One dtype for all the roles. Those in `or_float32` may also be float32 beside a half."""
    same = format_signatures((*roles, *or_float32), "dense", DTYPES)
    if not or_float32:
        return same
    wide = dict.fromkeys(or_float32, TensorFormat(torch.float32))
    halves = format_signatures(roles, "dense", DTYPES[:2])
    return (*same, *(FormatSignature({**half, **wide}) for half in halves))


def with_fp8_caches(*roles: str) -> tuple[FormatSignature, ...]:
    """One dtype for all the roles, beside a key cache and a value cache in either kind of e4m3."""
    return tuple(
        FormatSignature({**plain, **dict.fromkeys(("key_cache", "value_cache"), TensorFormat(fp8))})
        for fp8 in E4M3
        for plain in dense(*roles)
    )


def triton_kernel(
    op: Op[..., Any],
    formats: Iterable[FormatSignature],
    platform: Requirement = ANY_GPU,
    when: Callable[..., object] | None = None,
) -> Callable[[Function], Function]:
    """Register the decorated launcher as "triton". It takes a `Gpu`, then the op's arguments.

    It imports its kernels, and so triton, only when it runs.
    """
    when = when if find_spec("triton") else _triton_is_missing
    register = op.kernel("triton", platform=platform, formats=formats, when=when)
    return lambda launcher: register(replayed(launcher))


def _triton_is_missing(*args: object, **kwargs: object) -> Declined:
    return Declined("needs triton, which is not installed")
