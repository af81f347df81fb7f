"""What the catalogue's kernels declare when they register."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

from opstrata.core import Declined, Op
from opstrata.platforms import Requirement
from opstrata.signatures import FormatSignature, TensorFormat, format_signatures

F = TypeVar("F", bound=Callable[..., Any])

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ANY_GPU = Requirement(("cuda", "hip"))
# Excludes sm_80, which has no fp8, and gfx942, whose fp8 is e4m3fnuz.
FP8_GPU = Requirement(("cuda", "hip"), features={"fp8"})


def dense(*roles: str, or_float32: Sequence[str] = ()) -> tuple[FormatSignature, ...]:
    """One dtype for all the roles. Those in `or_float32` may also be float32 beside a half."""
    same = format_signatures((*roles, *or_float32), "dense", DTYPES)
    if not or_float32:
        return same
    wide = dict.fromkeys(or_float32, TensorFormat(torch.float32))
    halves = format_signatures(roles, "dense", DTYPES[:2])
    return (*same, *(FormatSignature({**half, **wide}) for half in halves))


def triton_kernel(
    op: Op[..., Any],
    formats: Iterable[FormatSignature],
    platform: Requirement = ANY_GPU,
    when: Callable[..., object] | None = None,
) -> Callable[[F], F]:
    """Register the kernel "triton". The function imports its launcher, and so triton, when run."""
    when = when if find_spec("triton") else _triton_is_missing
    return op.kernel("triton", platform=platform, formats=formats, when=when)


def _triton_is_missing(*args: object, **kwargs: object) -> Declined:
    return Declined("needs triton, which is not installed")
