"""torch's own fp8 product, which is cuBLASLt or CUTLASS, and the calls that it takes."""

import torch
from torch import Tensor

from opstrata.core import Declined

# Private, but what engines call, and the one spelling that every supported torch has.
_scaled_mm = getattr(torch, "_scaled_mm", None)
_CPU_HAS_ROWWISE = torch.__version__ >= "2.13"


def torch_scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    if _scaled_mm is None:
        raise RuntimeError("opstrata::scaled_mm: this torch has no _scaled_mm; use another kernel")
    out: Tensor = _scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=out_dtype)
    return out


def torch_applies(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> bool | Declined:
    """True only where every supported torch takes the call on every NVIDIA GPU with fp8."""
    if _scaled_mm is None:
        return Declined("this torch has no _scaled_mm")
    if a.dim() != 2 or b.dim() != 2 or not (a.numel() and b.numel()):
        return Declined("needs two matrices that are not empty")
    depth, width = b.shape
    if depth % 16 or width % 16:
        return Declined("needs K and N to be multiples of 16")
    if a.stride() != (depth, 1) or b.stride() != (1, depth):
        return Declined("needs a dense and row-major, and b dense and column-major")
    if not (_aligned(a) and _aligned(b) and _aligned(a_scale) and _aligned(b_scale)):
        return Declined("needs its tensors to start on 16-byte boundaries")
    if torch.float64 in (out_dtype, a_scale.dtype):
        return Declined("has no float64")
    if bias is not None and not (
        bias.dtype == out_dtype != torch.float32 and bias.stride() == (1,) and _aligned(bias)
    ):
        return Declined("needs a bias to be dense, aligned and of a half-precision out_dtype")
    if a_scale.numel() == 1 and b_scale.numel() == 1:
        return True
    if a_scale.shape != (a.shape[0], 1) or b_scale.shape != (1, width):
        return Declined("needs one scale for each tensor, or one for each row and column")
    # torch also looks at the stride of a dimension of size 1, which `is_contiguous` ignores.
    dense = a_scale.stride() == (1, 1) and b_scale.stride() in ((1, 1), (width, 1))
    if out_dtype != torch.bfloat16 or not dense:
        return Declined("needs row and column scales to be dense, with a bfloat16 result")
    # Asked of the storage, because a CPU tensor under verification says that it is on a GPU.
    if not _CPU_HAS_ROWWISE and a.untyped_storage().device.type == "cpu":
        return Declined("has no row scales on the CPU before torch 2.13")
    return True


def _aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.element_size() % 16 == 0
