"""Find the layers of a model that an op can compute, and swap their classes."""

import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from opstrata.kernels._inductor import warmup
from opstrata.kernels._norm import rms_norm
from opstrata.kernels._rope import rope
from opstrata.kernels._transformers import _angles, _attention
from opstrata.kernels._transformers._classes import blank, patched_class
from opstrata.kernels._transformers._probing import probing
from opstrata.kernels._transformers._replacement import (
    NotReplaceableError,
    Replacement,
    stock_class,
    weight_of,
)


@dataclass(frozen=True)
class Patch:
    """What `patch_model` did to a model. Printing it gives a summary.

    Attributes:
        model: The name of the model's class.
        replaced: By each patched module's name, the op that it now calls.
        left: By each other norm's, MLP's and attention's name, why it was left as it is.
    """

    model: str
    replaced: Mapping[str, str]
    left: Mapping[str, str]
    _modules: tuple[nn.Module, ...] = field(repr=False)

    def undo(self) -> None:
        """Give each patched module its own class again."""
        for module in self._modules:
            module.__class__ = stock_class(module)

    def __str__(self) -> str:
        if self.replaced:
            lines = [f"{self.model}:"]
        else:
            lines = [
                f"{self.model} is left untouched: no op computes one of its layers, as they do "
                "Llama's norms, gated MLPs and rotary embedding"
            ]
        lines += [f"  {op} in {n} modules" for op, n in Counter(self.replaced.values()).items()]
        lines += [f"  left {n} modules: {why}" for why, n in Counter(self.left.values()).items()]
        return "\n".join(lines)


def patch_model(model: nn.Module) -> Patch:
    """Make a model's RMS norms, gated MLPs and rotary embedding call the catalogue's ops.

    A module is recognised by probing what it computes, and left as it is if no op computes the
    same. One whose code or settings change later runs its own forward again. On a CPU the ops are
    compiled for the model's dtype, so call this again after changing that.

    Args:
        model: Any module, such as one of transformers. Only this instance changes, and its state
            dict stays as it is. If nothing in it can be replaced, there is a warning.

    Returns:
        What was replaced, what was left and why, and a way to undo it.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch_model takes a torch.nn.Module, got a {type(model).__name__}")
    classes: dict[nn.Module, type] = {}
    replaced, left, embeddings = {}, {}, []
    for name, module in model.named_modules():
        if _angles.frequencies_of(module) and not any(module.children()):
            embeddings.append(module)
            continue
        try:
            found = patched_class(module)
            if found is None:
                continue
            subclass, replacement = found
            example = _example(model, module, replacement)
        except NotReplaceableError as reason:
            left[name] = str(reason)
            if type(module) is not stock_class(module):  # It has changed since an earlier patch.
                classes[module] = stock_class(module)
            continue
        if example is not None and example[0].is_cpu:
            warmup(replacement.op, *example, *replacement.options)
        replaced[name], classes[module] = replacement.op.name.split("::")[1], subclass
    for module in embeddings if "rope" in replaced.values() else ():
        with suppress(NotReplaceableError):  # Then `rope` serves only where it can read the angles.
            if found := patched_class(module):
                classes[module] = found[0]
    for module, kind in classes.items():  # Only now, so that an interruption changes nothing.
        module.__class__ = kind
    patch = Patch(type(model).__name__, replaced, left, tuple(classes))
    if not replaced:
        warnings.warn(str(patch), stacklevel=2)
    return patch


def _example(
    model: nn.Module, module: nn.Module, replacement: Replacement
) -> tuple[Tensor, ...] | None:
    """Tensors like those that the module will pass to its op, if they are known."""
    if replacement.op is rope:
        with probing():
            return _attention.example(model, module, replacement.repeated_angles)
    weight = weight_of(module)
    if weight is None or replacement.width is None:
        return None
    x = weight.new_zeros(1, 2, replacement.width)
    return (x, weight) if replacement.op is rms_norm else (x,)


def _blank(stock: type, activation: str) -> Any:
    """Pickles of patched models from earlier releases name this function and its arguments."""
    return blank(stock)
