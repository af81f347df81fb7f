"""Products of matrices: the dtypes that cuBLAS lacks, and the forms that only CUDA has."""

from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import HALVES, INTEGERS, formula, refuse
from opstrata.emulator._torch.runtime import runtime

refuse(
    (*INTEGERS, torch.bool),
    """mm.default mm.out addmm.default addmm.out addmm_ bmm.default bmm.out baddbmm.default
    baddbmm.out baddbmm_ addbmm addbmm_ addmv addmv_ dot.default vdot.default _addmm_activation
    convolution.default""",
)


def _widened(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if left.dtype != right.dtype:
        raise RuntimeError(f"input dtypes must be the same, got {left.dtype} and {right.dtype}")
    if out_dtype != left.dtype and not (out_dtype == torch.float32 and left.dtype in HALVES):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if left.dtype in (*INTEGERS, torch.bool):
        raise NotImplementedError(f"\"addmm_cuda\" not implemented for '{left.dtype}'")
    return (left.float(), right.float()) if left.dtype in HALVES else (left, right)


@formula("mm.dtype mm.dtype_out")
def _mm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.mm(*_widened(left, right, out_dtype)).to(out_dtype)


@formula("bmm.dtype bmm.dtype_out")
def _bmm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.bmm(*_widened(left, right, out_dtype)).to(out_dtype)


@formula("addmm.dtype addmm.dtype_out baddbmm.dtype baddbmm.dtype_out")
def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, out_dtype: torch.dtype, **factors: Any
) -> Tensor:
    if bias.dtype not in (out_dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    left, right = _widened(left, right, out_dtype)
    product = torch.baddbmm if left.dim() == 3 else torch.addmm
    return product(bias.to(left.dtype), left, right, **factors).to(out_dtype)


@formula("_int_mm")
def _int_mm(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() != 2 or right.dim() != 2:
        raise RuntimeError(f"Expected two matrices, got {left.dim()}-D and {right.dim()}-D tensors")
    if left.dtype != torch.int8 or right.dtype != torch.int8:
        raise RuntimeError(f"Expected two int8 matrices, got {left.dtype} and {right.dtype}")
    if len(left) <= 16 and not runtime().platform.is_hip():
        raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {len(left)}")
    for name, size in (("self", left.size(1)), ("mat2", right.size(1))):
        if not size or size % 8:
            raise RuntimeError(
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}"
            )
    # Without VNNI the CPU's own kernel saturates on the way. In float64 every sum is exact.
    return (left.double() @ right.double()).long().int()


@formula("_grouped_mm")
def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The CPU's kernel checks the rest as CUDA's does."""
    if left.data_ptr() % 16 or right.data_ptr() % 16:
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    return torch._grouped_mm(left, right, offs, bias, out_dtype)
