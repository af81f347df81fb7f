"""Where torch computes in another way on a GPU: autocast, and sums in half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = frozenset(
    """__matmul__ __rmatmul__ addbmm addmm addmv baddbmm bmm conv1d conv2d conv3d einsum linear
    matmul mm mv tensordot""".split()  # noqa: SIM905
)
# The CPU rounds their intermediate sums to half precision, and a GPU does not.
_LOG_SUMS = ("cross_entropy", "log_softmax", "nll_loss")
# What CUDA's autocast runs in float32, and the CPU's does not.
_AUTOCAST_TO_FLOAT32 = frozenset(
    """__pow__ __rdiv__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist
    erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax logsumexp norm normalize
    pdist pow prod reciprocal renorm rsqrt sinh softmax softmin softplus sum tan""".split()  # noqa: SIM905
)


def call_as_on_gpu(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if name == "scaled_dot_product_attention" and not torch.backends.cuda.math_sdp_enabled():
        with sdpa_kernel(SDPBackend.MATH):  # The CPU may lack the one backend that was asked for.
            return call_as_on_gpu(name, func, args, kwargs)
    is_autocasting = torch.is_autocast_enabled("cuda")
    if not is_autocasting and not torch.is_autocast_enabled("cpu"):
        if name in _PRODUCTS:
            return _multiply(func, args, kwargs)
        if name in _LOG_SUMS:
            return _in_float32(func, args, kwargs)
        return func(*args, **kwargs)
    dtype = torch.get_autocast_dtype("cuda")
    is_product = name in _PRODUCTS
    if is_autocasting and "out" not in kwargs:
        if is_product:
            args, kwargs = _cast((args, kwargs), (*_HALVES, torch.float32), dtype)
        elif name in _AUTOCAST_TO_FLOAT32:
            args, kwargs = _cast((args, kwargs), _HALVES, torch.float32)
    # The tensors are really the CPU's, so its autocast does the rest of the GPU's work.
    uses_autocast = is_autocasting and not is_product and dtype in _HALVES
    with torch.autocast(
        "cpu", dtype if uses_autocast else None, uses_autocast, cache_enabled=False
    ):
        return _multiply(func, args, kwargs) if is_product else func(*args, **kwargs)


def _multiply(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """In float32, as tensor cores accumulate. On many CPUs that is also a hundred times faster."""
    others = {key: value for key, value in kwargs.items() if key not in ("out", "out_dtype")}
    operands = [leaf for leaf in tree_leaves((args, others)) if isinstance(leaf, Tensor)]
    dtype = kwargs.get("out_dtype")
    if isinstance(args[-1] if args else None, torch.dtype):
        *args, dtype = args
    if dtype is None:
        dtypes = {operand.dtype for operand in operands}
        if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES:
            return func(*args, **kwargs)
    wide_args, wide_kwargs = _cast((args, others), _HALVES, torch.float32)
    result, out = func(*wide_args, **wide_kwargs), kwargs.get("out")
    if out is None:
        return result if result is NotImplemented else result.to(dtype)
    if out.dtype != dtype:
        return func(*args, **kwargs)  # For torch's own error.
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _in_float32(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    dtypes = {
        each.dtype for each in leaves if isinstance(each, Tensor) and each.is_floating_point()
    }
    names_result = "out" in kwargs or any(isinstance(each, torch.dtype) for each in leaves)
    if names_result or len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES:
        return func(*args, **kwargs)
    wide_args, wide_kwargs = _cast((args, kwargs), _HALVES, torch.float32)
    return func(*wide_args, **wide_kwargs).to(dtype)


def _cast(tree: Any, these: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(dtype) if each.dtype in these else each, tree)
