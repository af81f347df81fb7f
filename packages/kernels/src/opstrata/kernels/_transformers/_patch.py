"""Find the layers that can be replaced, and swap their classes."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from opstrata.kernels._inductor import warmup
from opstrata.kernels._norm import rms_norm
from opstrata.kernels._rope import rope
from opstrata.kernels._transformers import _layers

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
_LAYER = re.compile(
    rf"transformers\.models\.\w+\.\w+:({'|'.join(_FAMILIES)})(RMSNorm|MLP|Attention)"
)


@dataclass(frozen=True)
class Patch:
    """`replaced` has the op that each module now calls, and `left` why each other does not."""

    model: str
    replaced: Mapping[str, str]
    left: Mapping[str, str]
    _modules: tuple[nn.Module, ...] = field(repr=False)

    def undo(self) -> None:
        for module in self._modules:
            module.__class__ = _stock_class(module)

    def __str__(self) -> str:
        if not self.replaced and not self.left:
            return (
                f"{self.model} is left untouched: it has no layer of transformers' "
                f"{', '.join(_FAMILIES)}"
            )
        lines = [f"{self.model}:"]
        lines += [f"  {op} in {n} modules" for op, n in Counter(self.replaced.values()).items()]
        lines += [f"  left {n} modules: {why}" for why, n in Counter(self.left.values()).items()]
        return "\n".join(lines)


def patch_model(model: nn.Module) -> Patch:
    """Make a Llama, Mistral, Qwen2, Qwen3 or Gemma model call the catalogue's ops.

    Only this instance changes, and its state dict stays as it is. On a CPU the ops are compiled
    for the model's dtype, so call it again after changing that. Any other architecture is left
    untouched, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch_model takes a torch.nn.Module, got a {type(model).__name__}")
    chosen: dict[str, tuple[nn.Module, type, str]] = {}
    left, foreign = {}, {}
    for name, module in model.named_modules():
        stock = _stock_class(module)
        match = _LAYER.fullmatch(f"{stock.__module__}:{stock.__qualname__}")
        if match is None:
            if stock.__name__.endswith(("Norm", "MLP", "Attention")):
                foreign[name] = f"{stock.__name__} is not a layer of a known family"
        elif (reason := _obstacle(module, stock, match[2])) is not None:
            left[name] = reason
        else:
            variant = type(module.act_fn).__name__ if match[2] == "MLP" else ""
            op, examples = _calls(module, name, match[2])
            for example in examples:
                warmup(op, *example)
            chosen[name] = module, _patched_class(stock, variant), op.name.split("::")[1]
    for module, patched, _ in chosen.values():  # Only now, so that an interruption changes nothing.
        module.__class__ = patched
    patch = Patch(
        type(model).__name__,
        {name: op for name, (_, _, op) in chosen.items()},
        {**left, **foreign} if chosen or left else {},
        tuple(module for module, _, _ in chosen.values()),
    )
    if not chosen:
        warnings.warn(str(patch), stacklevel=2)
    return patch


def _stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_opstrata_stock", type(module))


def _obstacle(module: Any, stock: Any, kind: str) -> str | None:
    if "forward" in vars(module):
        return "its forward has already been replaced, as accelerate's device_map does"
    if kind == "MLP" and type(module.act_fn).__name__ not in _layers.ACTIVATIONS:
        return f"no op has the activation {type(module.act_fn).__name__}"
    if kind == "MLP" and _layers.is_hooked(module.act_fn):
        return "its activation has a hook, which would no longer run"
    if kind == "Attention" and _layers.attention_forward(stock.forward) is None:
        return f"this release of transformers does not call {_layers.ROTARY} there"
    return None


def _calls(module: Any, name: str, kind: str) -> tuple[Any, list[tuple[Any, ...]]]:
    """The op that the module will call, and calls like those to compile it for on a CPU."""
    like = next((p for p in module.parameters() if p.dtype in _layers.DTYPES), None)
    if kind == "MLP":
        op, options = _layers.ACTIVATIONS[type(module.act_fn).__name__]
    else:
        op = rms_norm if kind == "RMSNorm" else rope
    if like is None or not like.is_cpu:
        return op, []
    zeros = like.detach().new_zeros
    if kind == "MLP":
        return op, [(zeros(1, 2, 2 * module.intermediate_size), *options)]
    if kind == "Attention":
        config, size = module.config, module.head_dim
        heads = (config.num_attention_heads, config.num_key_value_heads)
        return op, [(torch.arange(2), *(zeros(2, n, size) for n in heads), zeros(2, size))]
    gemma = type(module).__name__.startswith("Gemma")
    inputs = [zeros(1, 2, len(like))]
    if name.endswith(("q_norm", "k_norm")):  # Over each head; Gemma 3 has moved them to the front.
        heads_last = zeros(1, 2, 2, len(like))
        inputs = [heads_last, *[heads_last.transpose(1, 2)] * gemma]
    return op, [(x, like.detach(), *_layers.norm_options(module, gemma)) for x in inputs]


@cache
def _patched_class(stock: Any, activation: str) -> type:
    """A subclass with the same name. Unlike a bound method, it survives copying and pickling."""
    if stock.__name__.endswith("RMSNorm"):
        forward: Any = _layers.norm_forward(stock.forward, stock.__name__.startswith("Gemma"))
    elif activation:
        forward = _layers.mlp_forward(activation)
    else:
        forward = _layers.attention_forward(stock.forward)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock, activation), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_opstrata_stock": stock}
    return type(stock.__name__, (stock,), members)


def _blank(stock: type, activation: str) -> Any:
    return object.__new__(_patched_class(stock, activation))
