"""The fused kernels that torch's layers call only on CUDA: recurrent cells and dropout."""

from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._torch.ops.rules import body, wide


def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    exact: Tensor = wide(tensor)
    return exact if other is None else exact + other


@body("_thnn_fused_lstm_cell.default")
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The hidden state, the cell's state, and the four gates for the backward."""
    gates = _plus(input_gates, input_bias) + _plus(hidden_gates, hidden_bias)
    let_in, forget, new, let_out = gates.chunk(4, dim=1)
    cy = forget.sigmoid_() * cx + let_in.sigmoid_() * new.tanh_()
    hy = let_out.sigmoid_() * cy.tanh()
    return hy.to(cx.dtype), cy.to(cx.dtype), gates.to(cx.dtype)


@body("_thnn_fused_lstm_cell_backward_impl.default")
def _lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the gates, of the cell's old state, and of the bias."""
    let_in, forget, new, let_out = wide(gates).chunk(4, dim=1)
    squashed = wide(cy).tanh()
    if grad_hy is None:
        grad_hy = torch.zeros_like(cy)
    grad_cell = _plus(grad_hy * let_out * (1 - squashed.square()), grad_cy)
    each_gate = (
        grad_cell * new * let_in * (1 - let_in),
        grad_cell * cx * forget * (1 - forget),
        grad_cell * let_in * (1 - new.square()),
        grad_hy * squashed * let_out * (1 - let_out),
    )
    grad_gates = torch.cat(each_gate, dim=1).to(cx.dtype)
    return grad_gates, (grad_cell * forget).to(cx.dtype), grad_gates.sum(0) if has_bias else None


@body("_thnn_fused_gru_cell.default")
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The hidden state, and what the backward needs."""
    input_reset, input_update, input_new = _plus(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _plus(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    saved = torch.cat([reset, update, new, hx, hidden_new], dim=1)
    return (new + update * (hx - new)).to(hx.dtype), saved.to(hx.dtype)


@body("_thnn_fused_gru_cell_backward.default")
def _gru_cell_backward(grad_hy: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """The gradients of both sets of gates, of the old state, and of both biases."""
    reset, update, new, hx, hidden_new = wide(saved).chunk(5, dim=1)
    grad_new = grad_hy * (1 - update) * (1 - new.square())
    grad_update = grad_hy * (hx - new) * update * (1 - update)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    grad_input = torch.cat([grad_reset, grad_update, grad_new], dim=1).to(saved.dtype)
    grad_hidden = torch.cat([grad_reset, grad_update, grad_new * reset], dim=1).to(saved.dtype)
    grad_biases = (grad_input.sum(0), grad_hidden.sum(0)) if has_bias else (None, None)
    return grad_input, grad_hidden, (grad_hy * update).to(saved.dtype), *grad_biases


@body("_fused_dropout.default")
def _dropout(x: Tensor, kept: float, generator: Any = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.uint8).bernoulli_(kept, generator=generator)
    return _masked_scale(x, mask, 1 / kept), mask


@body("_masked_scale.default")
def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale
