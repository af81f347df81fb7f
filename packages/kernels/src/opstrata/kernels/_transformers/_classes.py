"""Make the subclass that a module becomes. Unlike a bound method, it survives being copied."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from opstrata.core import Op
from opstrata.core.internal import definitions
from opstrata.kernels._transformers import _angles, _attention, _mlp, _norm
from opstrata.kernels._transformers._assumptions import Bindings, Settings, has_hub_function
from opstrata.kernels._transformers._probing import probing
from opstrata.kernels._transformers._replacement import (
    NotReplaceableError,
    Replacement,
    stock_class,
)

# Only so that a layer that is no candidate for any op is still reported.
_LAYER_NAMES = ("Norm", "MLP", "Attention")
# By all that probing depends on, so that a model's layers are probed once and share a class.
_patched: dict[tuple[Any, ...], tuple[type, Replacement]] = {}


def patched_class(module: nn.Module) -> tuple[type, Replacement] | None:
    """The class with which `module` would call an op, or None if it is no kind of layer.

    Raises NotReplaceableError for a layer that would then compute something else.
    """
    stock = stock_class(module)
    bindings = Bindings(stock)
    is_norm, is_mlp = _norm.is_candidate(module), _mlp.is_candidate(module)
    is_attention = stock.__name__.endswith("Attention") or _attention.rotary_functions(stock)
    is_embedding = bool(_angles.frequencies_of(module))
    if not (
        is_norm or is_mlp or is_attention or is_embedding or stock.__name__.endswith(_LAYER_NAMES)
    ):
        return None
    if "forward" in vars(module):
        raise NotReplaceableError(
            "its forward has already been replaced, as accelerate's device_map does"
        )
    if has_hub_function(module):
        raise NotReplaceableError("a function that it calls has been replaced, as kernelize does")
    sizes: tuple[Any, ...]
    with probing():
        if is_norm:
            settings, sizes = bindings.follow_module(module, stock, ()), _norm.sizes(module)
            recognise = partial(_norm.recognise, module, stock)
        elif is_mlp:
            settings = bindings.follow_module(module, stock, _mlp.projections(module))
            recognise, sizes = partial(_mlp.recognise, module, stock), _mlp.sizes(module)
        elif is_attention:
            _attention.bind(stock, bindings)
            settings, sizes, recognise = Settings(), (), partial(_attention.recognise, stock)
        elif is_embedding:
            _angles.bind(stock, bindings)
            settings, sizes = Settings(), (_angles.repeats_halves(module),)
            recognise = partial(_angles.vouching_forward, stock, *sizes)
        else:
            bindings.require_original(stock.forward, f"{stock.__name__}.forward")
            raise NotReplaceableError(f"no op has the parameters of a {stock.__name__}")
        key = stock, bindings.key(), settings, sizes
        if key not in _patched:
            replacement = recognise()
            _patched[key] = _subclass(stock, replacement, bindings.checker(), settings), replacement
    return _patched[key]


def blank(stock: type) -> Any:
    """An empty module for a copy or a pickle to fill, which then patches itself."""
    return object.__new__(_restoring_class(stock))


def _subclass(
    stock: Any, replacement: Replacement, code_is_unchanged: Callable[[], bool], settings: Settings
) -> type:
    with_op = replacement.forward

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and _would_run_reference(replacement.op, self, args, kwargs):
            return stock.forward(self, *args, **kwargs)
        if code_is_unchanged() and settings.hold_for(self):
            return with_op(self, *args, **kwargs)
        return stock.forward(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank, (stock,), self.__getstate__()

    vars(forward)["__signature__"] = signature(stock.forward)
    members = {"forward": forward, "__reduce_ex__": reduce, "_opstrata_stock": stock}
    return type(stock.__name__, (stock,), members)


def _would_run_reference(
    op: Op[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """For a gradient an op runs its reference, which uncompiled is slower than a model's code."""
    if torch.compiler.is_compiling() or definitions[op.name].autograd.backward:
        return False
    if any(isinstance(each, Tensor) and each.requires_grad for each in (*args, *kwargs.values())):
        return True
    return any(parameter.requires_grad for parameter in module.parameters())


@cache
def _restoring_class(stock: Any) -> type:
    def restore(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = stock
        self.__setstate__(state)
        # The process that loads a pickle may have other code than the one that saved it.
        with suppress(NotReplaceableError):
            if found := patched_class(self):
                self.__class__ = found[0]

    return type(stock.__name__, (stock,), {"__setstate__": restore})
