"""A mixture of experts: choosing each token's experts, and running them."""

import torch
from torch import Tensor
from torch.nn import functional

from opstrata.core import Declined, op
from opstrata.kernels._checks import FLOATS, INDICES, expect, refuse_option, refuse_shape
from opstrata.kernels._launching import Gpu
from opstrata.kernels._precision import matmul, widen
from opstrata.kernels._registration import dense, triton_kernel

MOST_EXPERTS = 2048  # for the Triton kernels
LEAST_TOTAL = 1e-20  # Weights that have all underflowed stay 0 when they are renormalised.


@op("opstrata::route_experts")
def route_experts(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 weights and int32 ids `[T, top_k]` of each token's best experts, best first.

    Ties go to the lower id, and NaN counts as the best.

    Args:
        logits: `[T, E]`.
        top_k: How many experts a token gets.
        scoring: "softmax" or "sigmoid", which turns the logits into scores.
        renormalize: Make a token's weights sum to 1.
        bias: `[E]`. It is added to the scores for the choice, and not for the weights.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check_routing(logits, top_k, scoring, bias)
    logits = widen(logits)
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    # Logits have the order of their scores, and do not round to ties as those can.
    merit = logits if bias is None else scores + bias.to(scores.dtype)
    ids = merit.sort(dim=-1, descending=True, stable=True).indices[:, :top_k]
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=LEAST_TOTAL)
    return weights, ids.int()


@op("opstrata::fused_moe")
def fused_moe(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """For each token, the weighted sum of its experts, as `[T, H]`.

    Expert e is `down[e] @ (silu(gate @ x) * (up @ x))`. The activations are rounded to x's dtype
    before the down projection, so in float16 they can overflow.

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]`, holding the gate and then the up projection.
        down: `[E, H, I]`.
        weights: `[T, K]`, in x's dtype or float32.
        ids: `[T, K]`. One that is no expert's, such as -1 for another rank's, adds nothing.

    Raises:
        ValueError: If a shape, a dtype, a device or an option is wrong.
    """
    _check_experts(x, gate_up, down, weights, ids)
    tokens, width = widen(x), down.shape[2]
    out = torch.zeros_like(tokens)
    # Each expert runs on every token, since picking its own would need their count on the host.
    for expert in range(gate_up.shape[0]):
        projected = matmul(tokens, widen(gate_up[expert]).T)
        hidden = functional.silu(projected[:, :width]) * projected[:, width:]
        hidden = widen(hidden.to(x.dtype))
        is_chosen = ids == expert
        weight = weights.to(tokens.dtype).where(is_chosen, 0).sum(1, keepdim=True)
        result = matmul(hidden, widen(down[expert]).T) * weight
        out = out + result.where(is_chosen.any(1, keepdim=True), 0)
    return out.to(x.dtype)


# Tracing the reference would take a step for each expert.
@fused_moe.register_fake
def _fake(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    _check_experts(x, gate_up, down, weights, ids)
    return x.new_empty(x.shape)


def _check_routing(logits: Tensor, top_k: int, scoring: str, bias: Tensor | None) -> None:
    name = "route_experts"
    expect(name, "logits", logits, FLOATS, ("tokens", "experts"))
    experts = logits.shape[1]
    if not 1 <= top_k <= experts:
        refuse_option(name, "top_k", top_k, f"from 1 to the {experts} experts of logits")
    if scoring not in ("softmax", "sigmoid"):
        refuse_option(name, "scoring", scoring, "'softmax' or 'sigmoid'")
    if bias is not None:
        expect(name, "bias", bias, FLOATS, (experts,), logits.device)


def _check_experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor) -> None:
    name = "fused_moe"
    expect(name, "x", x, FLOATS, ("tokens", "hidden"))
    (tokens, hidden), same, device = x.shape, (x.dtype,), x.device
    expect(name, "gate_up", gate_up, same, ("experts", "2 * I", hidden), device)
    experts, both, _ = gate_up.shape
    if both % 2:
        refuse_shape(name, "gate_up", gate_up, f"[experts, 2 * I, {hidden}], the gate and then up")
    expect(name, "down", down, same, (experts, hidden, both // 2), device)
    expect(name, "weights", weights, (x.dtype, torch.float32), (tokens, "top_k"), device)
    expect(name, "ids", ids, INDICES, weights.shape, device)


_TOO_MANY = Declined(f"takes at most {MOST_EXPERTS} experts")


def _logits_fit(logits: Tensor, *options: object) -> object:
    return logits.dim() != 2 or logits.shape[1] <= MOST_EXPERTS or _TOO_MANY


def _experts_fit(x: Tensor, gate_up: Tensor, *others: Tensor) -> object:
    return gate_up.dim() != 3 or gate_up.shape[0] <= MOST_EXPERTS or _TOO_MANY


@triton_kernel(route_experts, dense("logits"), when=_logits_fit)
def _route_experts_triton(
    gpu: Gpu, logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    from opstrata.kernels._moe.routing_kernel import launch

    _check_routing(logits, top_k, scoring, bias)
    return launch(gpu, logits, top_k, scoring, LEAST_TOTAL if renormalize else None, bias)


@triton_kernel(fused_moe, dense("x", "gate_up", "down"), when=_experts_fit)
def _fused_moe_triton(
    gpu: Gpu, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    from opstrata.kernels._moe.experts_kernel import launch

    _check_experts(x, gate_up, down, weights, ids)
    return launch(gpu, x, gate_up, down, weights, ids)
