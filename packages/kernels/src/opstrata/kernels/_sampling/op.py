"""Choosing each sequence's next token from its logits."""

import math

import torch
from torch import Tensor

from opstrata.core import op
from opstrata.kernels._checks import FLOATS, INDICES, expect, refuse_shape
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import widen
from opstrata.kernels._registration import dense, triton_kernel


@op("opstrata::sample")
def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
) -> Tensor:
    """One int64 id for each row. The filters apply in the order of the arguments.

    Tokens that tie are kept together, and the best always is. A row whose best logit is infinite
    takes the first of the best. Every argument but the first is `[B]`, and the floats have the
    logits' dtype or float32.

    Args:
        logits: `[B, V]`. NaN counts as -inf.
        temperature: Divides the logits. With 0 or less, the first of the best tokens is taken.
        top_k: Keeps so many of the best tokens. 0 or less is off.
        top_p: Keeps the fewest best of those that hold so much of their probability. 1 is off.
        min_p: Keeps those that are at least so likely beside the best. 0 is off.
        uniform: A random number in [0, 1). The id is the first whose cumulative probability
            exceeds it.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check(logits, temperature, top_k, top_p, min_p, uniform)
    scores, vocab = widen(logits.detach()), logits.shape[1]
    scores = scores.where(~scores.isnan(), -math.inf)
    temperature, top_p, min_p, uniform = (
        each.detach().to(scores.dtype)[:, None] for each in (temperature, top_p, min_p, uniform)
    )
    ranked = scores.sort(descending=True).values
    best = ranked[:, :1]
    is_random = (temperature > 0) & best.isfinite()

    def weights_of(values: Tensor) -> Tensor:
        """Probabilities, as multiples of the best token's."""
        return torch.exp((values - best) / temperature).where(is_random & (values > -math.inf), 0)

    # Each filter keeps the logits from some least one up.
    last_rank = (top_k.long().clamp(max=vocab).where(top_k > 0, vocab) - 1)[:, None]
    least = ranked.gather(1, last_rank)
    mass = weights_of(ranked).where(ranked >= least, 0).cumsum(-1)
    last_rank = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True).clamp(max=vocab - 1)
    least = ranked.gather(1, last_rank).where(top_p < 1, least)
    weights = weights_of(scores)
    weights = weights.where((scores >= least) & ~(weights < min_p.clamp(max=1)), 0)

    # A number that is too close to 1 for any sum to exceed takes the last token that is kept.
    mass, ids = weights.cumsum(-1), torch.arange(vocab, device=logits.device)
    exceeds = (weights > 0) & (mass > uniform * mass[:, -1:])
    drawn = ids.where(exceeds, vocab).amin(-1).minimum(ids.where(weights > 0, 0).amax(-1))
    return drawn.where(is_random[:, 0], ids.where(scores == best, vocab).amin(-1))


def _check(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
) -> None:
    name = "sample"
    expect(name, "logits", logits, FLOATS, ("batch", "vocab"))
    (rows, vocab), dtypes, device = logits.shape, (logits.dtype, torch.float32), logits.device
    if vocab == 0:
        refuse_shape(name, "logits", logits, "[batch, vocab] with a vocab of at least 1")
    expect(name, "temperature", temperature, dtypes, (rows,), device)
    expect(name, "top_k", top_k, INDICES, (rows,), device)
    expect(name, "top_p", top_p, dtypes, (rows,), device)
    expect(name, "min_p", min_p, dtypes, (rows,), device)
    expect(name, "uniform", uniform, dtypes, (rows,), device)


@triton_kernel(sample, dense("logits"))
def _sample_triton(
    gpu: Gpu,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
) -> Tensor:
    from opstrata.kernels._sampling.triton_kernel import launch

    _check(logits, temperature, top_k, top_p, min_p, uniform)
    return launch(gpu, logits, temperature, top_k, top_p, min_p, uniform)
