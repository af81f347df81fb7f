"""The steps of `SyncBatchNorm` between its collectives, which only CUDA has."""

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import body, formula, wide


def _by_channel(x: Tensor) -> Tensor:
    """As [channels, elements]."""
    exact: Tensor = wide(x)
    return exact.transpose(0, 1).flatten(1)


def _spread(of_each_channel: Tensor, x: Tensor) -> Tensor:
    return of_each_channel.view(-1, *[1] * (x.dim() - 2))


@body("batch_norm_stats.default")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(_by_channel(x), 1, correction=0)
    return mean, (var + eps).rsqrt()


@body("batch_norm_gather_stats_with_counts.default")
def _merged_statistics(
    x: Tensor,
    means: Tensor,
    rstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The means and the reciprocal deviations have a row for each rank."""
    total = wide(counts).sum()
    shares = counts.view(-1, 1) / total
    mean = (shares * means).sum(0)
    var = (shares * (rstds**-2 - eps + (means - mean).square())).sum(0)
    for running, now in ((running_mean, mean), (running_var, var * total / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * wide(running) + momentum * now)
    return mean, (var + eps).rsqrt()


@formula("batch_norm_elemt")
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, rstd: Tensor, eps: float
) -> Tensor:
    out = (x - _spread(mean, x)) * _spread(rstd if weight is None else rstd * weight, x)
    return (out if bias is None else out + _spread(bias, x)).to(x.dtype)


@body("batch_norm_backward_reduce.default")
def _backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor | None, ...]:
    """Two sums that the input's gradient needs, and the gradients of the weight and the bias."""
    for_input, for_weight, for_bias = wanted
    total = _by_channel(grad).sum(1)
    along = (_by_channel(grad) * (_by_channel(x) - mean[:, None])).sum(1)
    dtype = total.dtype if weight is None else weight.dtype
    return (
        total if for_input else None,
        along if for_input else None,
        (along * rstd).to(dtype) if for_weight else None,
        total.to(dtype, copy=True) if for_bias else None,
    )


@body("batch_norm_backward_elemt.default")
def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    along: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    slope = _spread(along / count * rstd.square(), x)
    centred = grad - _spread(total / count, x) - (x - _spread(mean, x)) * slope
    return (centred * _spread(rstd if weight is None else rstd * weight, x)).to(x.dtype)
