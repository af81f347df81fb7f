"""Run an attention module's own code, with `rope` in place of the rotary function that it calls.

Reusing that code keeps its cache, masks and attention backends, in any release.
"""

import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opstrata.kernels._rope import rope
from opstrata.kernels._transformers._angles import has_equal_halves, probe_angles
from opstrata.kernels._transformers._assumptions import Bindings, names_in
from opstrata.kernels._transformers._replacement import (
    Forward,
    NotReplaceableError,
    Replacement,
    weight_of,
)
from opstrata.kernels._transformers._rotary import recognise_rotation


def rotary_functions(stock: Any) -> dict[str, Any]:
    """The globals in the class's forward that may rotate: those that take a cos and a sin."""
    return {name: value for name, value in _globals_of(stock).items() if _takes_angles(value)}


def bind(stock: Any, bindings: Bindings) -> None:
    """Add all that the replacement relies on to `bindings`. Raises NotReplaceableError."""
    forward = bindings.add_member(stock, "forward")
    bindings.require_original(forward, f"{stock.__name__}.forward")
    scope = inspect.unwrap(forward).__globals__
    for name in _globals_of(stock):  # The replacement has a copy of them.
        bindings.add_global(scope, name)
    for name, function in rotary_functions(stock).items():
        bindings.follow(function, name)


def recognise(stock: Any) -> Replacement:
    """The class's forward with `rope` in it. Raises NotReplaceableError."""
    functions = rotary_functions(stock)
    if not functions:
        for name, value in _globals_of(stock).items():  # To name the cause, if it is one of them.
            if isinstance(value, types.FunctionType):
                Bindings(stock).require_original(value, name)
        raise NotReplaceableError("it passes no cos and sin to a rotary function")
    if len(functions) > 1:
        raise NotReplaceableError(f"it chooses between {' and '.join(functions)}")
    ((name, function),) = functions.items()
    rotation = recognise_rotation(function, name)
    forward = _with_globals(stock.forward, {name: rotation.rotate})
    return Replacement(rope, (rotation.interleaved,), forward, repeated_angles=rotation.repeated)


def example(model: nn.Module, module: Any, repeated_angles: bool) -> tuple[Tensor, ...] | None:
    """Tensors like those that `rope` will get in `module`, if that shows its sizes.

    Raises NotReplaceableError unless the rotary embeddings of `model` give angles that suit it.
    """
    like = weight_of(module)
    angles = probe_angles(model, module, torch.float32 if like is None else like.dtype)
    if repeated_angles and not all(map(has_equal_halves, angles)):
        raise NotReplaceableError("its two halves turn by different angles, which rope cannot do")
    config, size = getattr(module, "config", None), getattr(module, "head_dim", None)
    heads = getattr(config, "num_attention_heads", None)
    if like is None or size is None or heads is None:
        return None
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    rotary = angles[0].shape[-1] if repeated_angles else 2 * angles[0].shape[-1]
    if rotary > size:
        return None
    zeros = like.new_zeros
    cache = zeros(2, rotary, dtype=angles[0].dtype)
    return zeros(2, dtype=torch.int64), zeros(2, heads, size), zeros(2, kv_heads, size), cache


def _globals_of(stock: Any) -> dict[str, Any]:
    forward = inspect.unwrap(stock.forward)
    if not isinstance(forward, types.FunctionType):
        return {}
    scope = forward.__globals__
    return {name: scope[name] for name in names_in(forward.__code__) if name in scope}


def _takes_angles(value: Any) -> bool:
    function = value.forward if isinstance(value, nn.Module) else value
    if not isinstance(function, types.FunctionType | types.MethodType):
        return False
    return {"cos", "sin"} <= inspect.signature(function).parameters.keys()


def _with_globals(original: Any, changes: Mapping[str, Any]) -> Forward:
    """A copy of a function, and of its decorators, that sees these globals changed."""
    inner = getattr(original, "__wrapped__", None)
    scope, cells, attributes = original.__globals__, original.__closure__, dict(vars(original))
    if inner is None:
        # Given a module's name, Dynamo would look in that module and not in this copy.
        scope = {name: value for name, value in {**scope, **changes}.items() if name != "__name__"}
    elif any(cell.cell_contents is inner for cell in cells or ()):
        attributes["__wrapped__"] = changed = _with_globals(inner, changes)
        cells = tuple(types.CellType(changed) if c.cell_contents is inner else c for c in cells)
    else:
        raise NotReplaceableError("its forward has a decorator that cannot be copied")
    code = original.__code__.replace()
    forward = types.FunctionType(code, scope, original.__name__, original.__defaults__, cells)
    forward.__kwdefaults__ = original.__kwdefaults__
    vars(forward).update(attributes)
    return forward
