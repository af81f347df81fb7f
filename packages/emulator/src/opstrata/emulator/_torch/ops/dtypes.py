"""The dtypes that only one of CUDA and the CPU has, op by op. Products have a file of their own."""

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import (
    COMPLEX_HALF,
    EVERY_DTYPE,
    FP8,
    HALVES,
    INTEGERS,
    formula,
    refuse,
    widen,
)

# Only the CPU's.

refuse(
    INTEGERS,
    """avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
    upsample_bilinear2d.default upsample_bilinear2d.out upsample_bicubic2d.default
    upsample_bicubic2d.out _upsample_bilinear2d_aa.default _upsample_bilinear2d_aa.out
    _upsample_bicubic2d_aa.default _upsample_bicubic2d_aa.out""",
)
refuse((*INTEGERS, torch.bool), "native_dropout_backward.default")
refuse(HALVES, "igamma igamma_ igammac igammac_ histc")
if torch.__version__ < "2.14":
    refuse(HALVES, "angle")
refuse(EVERY_DTYPE, "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts")
refuse(EVERY_DTYPE, "_histogramdd_from_bin_tensors _upsample_inter_area2d")


@formula("scatter_reduce scatter_reduce_", [torch.bool])
def _scatter_reduce_of_booleans(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if reduce != "sum":
        raise NotImplementedError(f"\"scatter_reduce_cuda_{reduce}\" not implemented for 'Bool'")
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


# Only CUDA's.

widen(
    HALVES,
    """avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa.default _upsample_bilinear2d_aa.out
    _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa.default _upsample_bicubic2d_aa.out
    _upsample_bicubic2d_aa_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward rrelu_with_noise
    rrelu_with_noise_ trace.default""",
)
widen(
    COMPLEX_HALF,
    """acos acos_ acosh acosh_ asin asin_ asinh asinh_ atan atan_ atanh atanh_ cos cos_ cosh cosh_
    exp exp_ log log_ sin sin_ sinh sinh_ tan tan_ tanh tanh_
    div div_ pow pow_ lerp lerp_ sqrt sqrt_ rsqrt rsqrt_ sigmoid sigmoid_ sigmoid_backward
    tanh_backward logaddexp angle prod cumprod sum.dim_IntList sum.IntList_out trace.default""",
)


@formula("abs.out", [torch.bool])
def _abs_of_booleans(x: Tensor) -> Tensor:
    return x


@formula("trace.default", [torch.bool])
def _trace_of_booleans(x: Tensor) -> Tensor:
    return x.long().trace()


@formula("histc", INTEGERS)
def _histc_of_integers(x: Tensor, bins: int = 100, least: float = 0, most: float = 0) -> Tensor:
    return x.double().histc(bins, least, most).long().to(x.dtype)


@formula("nansum", [torch.complex32, torch.complex64, torch.complex128])
def _nansum_of_complex(
    x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.complex64))
    return wide.masked_fill(wide.isnan(), 0).sum(dim, keepdim).to(dtype or x.dtype)


@formula("gather.default gather.out", FP8)
def _gather_of_fp8(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return x.view(torch.uint8).gather(dim, index).view(x.dtype)


@formula("scatter.src scatter.src_out scatter_.src", FP8)
def _scatter_of_fp8(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if source.dtype != x.dtype:
        raise RuntimeError("scatter(): Expected self.dtype to be equal to src.dtype")
    return x.view(torch.uint8).scatter(dim, index, source.view(torch.uint8)).view(x.dtype)


@formula("scatter.value scatter.value_out scatter_.value", FP8)
def _scatter_number_of_fp8(x: Tensor, dim: int, index: Tensor, number: float) -> Tensor:
    return _scatter_of_fp8(x, dim, index, x.new_full(index.shape, number))
