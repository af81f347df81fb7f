"""The forward passes that replace a model's norms, gated MLPs and rotary embedding."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as _everywhere

from opstrata.kernels._activation import gelu_and_mul, silu_and_mul
from opstrata.kernels._norm import rms_norm
from opstrata.kernels._rope import rope
from opstrata.kernels._transformers._projection import gate_and_up

Forward = Callable[..., Any]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROTARY = "apply_rotary_pos_emb"
# By the class of an MLP's act_fn, which may differ from what its config says.
ACTIVATIONS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "SiLU": (silu_and_mul, ()),
    "SiLUActivation": (silu_and_mul, ()),
    "GELUActivation": (gelu_and_mul, ("none",)),
    "GELUTanh": (gelu_and_mul, ("tanh",)),
    "NewGELUActivation": (gelu_and_mul, ("tanh",)),
}


def norm_options(norm: Any, gemma: bool) -> tuple[float, float, bool]:
    """Gemma scales by 1 + weight and rounds once; the others round before the weight as well."""
    return (norm.eps, 1.0, False) if gemma else (norm.variance_epsilon, 0.0, True)


# These run between matrix products that empty the caches, where each Python call, and each of
# nn.Module's attribute lookups, costs microseconds. So they read a module's tables directly.


def norm_forward(original: Forward, gemma: bool) -> Forward:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        weight, dtype = self._parameters.get("weight"), hidden_states.dtype
        if weight is None or weight.dtype is not dtype or dtype not in DTYPES:
            return original(self, hidden_states)  # torch's promotion rules decide the result.
        return rms_norm(hidden_states, weight, *norm_options(self, gemma))

    return forward


def mlp_forward(activation: str) -> Forward:
    op, options = ACTIVATIONS[activation]

    def forward(self: Any, x: Tensor) -> Any:
        layers = self._modules
        gate, up, down = layers["gate_proj"], layers["up_proj"], layers["down_proj"]
        weights = None if torch.compiler.is_compiling() else _plain_weights(gate, up, down)
        if weights is None:
            return down(op(torch.cat([gate(x), up(x)], dim=-1), *options))
        return functional.linear(op(gate_and_up(x, weights[0], weights[1]), *options), weights[2])

    return forward


def _plain_weights(*layers: Any) -> list[Tensor] | None:
    """None if any layer has a bias, or is quantised, adapted, sharded or hooked."""
    if _everywhere._global_forward_hooks or _everywhere._global_forward_pre_hooks:
        return None
    weights = []
    for layer in layers:
        if type(layer) is not nn.Linear or is_hooked(layer):
            return None
        weights.append(layer._parameters.get("weight"))
        if type(weights[-1]) is not nn.Parameter or layer._parameters.get("bias", 0) is not None:
            return None
    return weights  # type: ignore[return-value]


def is_hooked(module: nn.Module) -> bool:
    """torch has no public way to ask."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def attention_forward(original: Any) -> Forward | None:
    """The model's own code, with our rotary function in place of its module's. None if it has none.

    Reusing that code keeps its cache, mask and attention backends, in any release.
    """
    inner = getattr(original, "__wrapped__", None)
    scope, cells = original.__globals__, original.__closure__
    if inner is not None:  # A decorator, which holds the function in its closure.
        replacement = attention_forward(inner)
        if replacement is None or not any(cell.cell_contents is inner for cell in cells or ()):
            return None
        cells = tuple(types.CellType(replacement) if c.cell_contents is inner else c for c in cells)
    elif ROTARY in original.__code__.co_names:
        # Given a module's name, Dynamo would look in that module and not in this copy.
        scope = {name: value for name, value in scope.items() if name != "__name__"}
        scope[ROTARY] = _rotate
    else:
        return None
    code = original.__code__.replace()
    forward = types.FunctionType(code, scope, original.__name__, original.__defaults__, cells)
    forward.__kwdefaults__ = original.__kwdefaults__
    vars(forward).update(vars(original), **({} if inner is None else {"__wrapped__": replacement}))
    return forward


def _rotate(query: Tensor, key: Tensor, cos: Any, sin: Tensor) -> tuple[Tensor, Tensor]:
    """query and key are `[batch, heads, length, size]`; cos and sin repeat their first halves."""
    batch, heads, length, size = query.shape
    compiling = torch.compiler.is_compiling()
    # Every layer of one forward pass gets the same cos, which can so carry the table for them all.
    table = None if compiling else getattr(cos, "_opstrata_table", None)
    if table is None or table[2] is not sin or table[3] != batch:
        half = cos.shape[-1] // 2
        cache = torch.cat([cos[..., :half], sin[..., :half]], dim=-1).flatten(0, -2)
        table = torch.arange(batch * length, device=cos.device) % cache.shape[0], cache, sin, batch
        if not compiling:
            cos._opstrata_table = table
    positions, cache, _, _ = table
    if query.dtype is not cache.dtype:  # Under autocast, where the stock code promotes too.
        dtype = torch.promote_types(query.dtype, cache.dtype)
        query, key, cache = query.to(dtype), key.to(dtype), cache.to(dtype)
    if length == 1 and not compiling:  # A decode step, where each view costs as much as the op.
        query, key = rope(positions, query.squeeze(2), key.squeeze(2), cache)
        return query.unsqueeze(2), key.unsqueeze(2)
    kv_heads = key.shape[1]
    query, key = rope(
        positions,
        query.transpose(1, 2).reshape(-1, heads, size),
        key.transpose(1, 2).reshape(-1, kv_heads, size),
        cache,
    )
    return (
        query.view(batch, length, heads, size).transpose(1, 2),
        key.view(batch, length, kv_heads, size).transpose(1, 2),
    )
