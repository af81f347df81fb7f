"""Softmax and the norms, which on CUDA keep their statistics of half precision in float32."""

from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import HALVES, body, formula, give_trait, wide, widen

aten = torch.ops.aten


def _narrow(tensor: Tensor | None, like: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or like is None else tensor.to(like.dtype)


def _check_same_dtype(x: Tensor, *parameters: Tensor | None) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.dtype != x.dtype:
            raise RuntimeError(f"expected scalar type {x.dtype} but found {parameter.dtype}")


# Softmax.


give_trait("softmax", "_softmax _log_softmax")
widen(HALVES, "_log_softmax")


def _half_to_float(x: Tensor) -> Tensor:
    if x.dtype != torch.float16:
        raise RuntimeError("conversion is supported for Half type only")
    return x.float()


@formula("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _half_to_float(x).softmax(dim)


@formula("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _half_to_float(x).log_softmax(dim)


@formula("_softmax_backward_data", (*HALVES, torch.float32))
def _softmax_backward(grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    exact = aten._softmax_backward_data(grad.float(), out.float(), dim, torch.float32)
    return exact.to(input_dtype)


@formula("_log_softmax_backward_data", (*HALVES, torch.float32))
def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
    exact = aten._log_softmax_backward_data(grad.float(), out.float(), dim, torch.float32)
    return exact.to(input_dtype)


# Layer norm.


@body("native_layer_norm.default", HALVES)
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    _check_same_dtype(x, weight, bias)
    out, mean, rstd = torch.native_layer_norm(x.float(), shape, wide(weight), wide(bias), eps)
    return out.to(x.dtype), mean, rstd


@body("native_layer_norm_backward.default", HALVES)
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], *rest: Any
) -> tuple[Tensor | None, ...]:
    *saved, wanted = rest
    grads = aten.native_layer_norm_backward(
        grad.float(), x.float(), shape, *map(wide, saved), wanted
    )
    return tuple(_narrow(each, x) for each in grads)


# RMS norm.


@body("_fused_rms_norm.default")
def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    if not x.is_floating_point():
        raise NotImplementedError(f"\"LayerNormKernelImpl\" not implemented for '{x.dtype}'")
    if list(x.shape[-len(shape) :]) != shape:
        raise RuntimeError(f"normalized_shape is {shape}, but the input's is {list(x.shape)}")
    _check_same_dtype(x, weight)
    exact = wide(x.contiguous())
    eps = torch.finfo(exact.dtype).eps if eps is None else eps
    rstd = exact.square().mean(list(range(-len(shape), 0)), keepdim=True).add_(eps).rsqrt_()
    out = exact * rstd if weight is None else exact * rstd * weight
    return out.to(x.dtype), rstd


@body("_fused_rms_norm_backward.default")
def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    grad, normed = wide(grad.contiguous()), x.contiguous() * rstd
    grad_x = grad_weight = None
    if wanted[0]:
        weighted = grad if weight is None else grad * weight
        along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
        grad_x = (weighted - normed * along) * rstd
    if wanted[1] and weight is not None:
        grad_weight = (grad * normed).sum_to_size(shape)
    return _narrow(grad_x, x), _narrow(grad_weight, weight)


# Batch norm.


@formula("native_batch_norm _native_batch_norm_legit.default _native_batch_norm_legit.out")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Out of training CUDA gives the running statistics, where the CPU gives none."""
    mean, var = wide(running_mean), wide(running_var)
    out, saved_mean, saved_rstd = torch.native_batch_norm(
        wide(x), wide(weight), wide(bias), mean, var, training, momentum, eps
    )
    if not training:
        return out.to(x.dtype), mean.clone(), (var + eps).rsqrt()
    if running_mean is not None and running_var is not None:
        running_mean.copy_(mean)
        running_var.copy_(var)
    return out.to(x.dtype), saved_mean, saved_rstd


@formula("_native_batch_norm_legit.no_stats _native_batch_norm_legit.no_stats_out")
def _batch_norm_without_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    return _batch_norm(x, weight, bias, None, None, *options)


@formula("_batch_norm_with_update")
def _batch_norm_with_update(*arguments: Any) -> tuple[Tensor, ...]:
    """The last result is cuDNN's workspace."""
    x, weight, bias, mean, var, momentum, eps = arguments
    results = _batch_norm(x, weight, bias, mean, var, True, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


@body("native_batch_norm_backward.default batch_norm_backward.default", HALVES)
def _batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    statistics, options = rest[:4], rest[4:7]
    grad_x, grad_weight, grad_bias = aten.native_batch_norm_backward(
        grad.float(), x.float(), wide(weight), *map(wide, statistics), *options
    )
    return _narrow(grad_x, x), _narrow(grad_weight, weight), _narrow(grad_bias, weight)
