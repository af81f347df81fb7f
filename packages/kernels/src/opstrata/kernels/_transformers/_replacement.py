"""What recognising a module gives: a replacement for its forward, or the reason there is none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opstrata.core import Op

Forward = Callable[..., Any]

# The dtypes in which modules are probed, and for which the ops are compiled.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class NotReplaceableError(Exception):
    """Its message says why a module is left as it is."""


@dataclass(frozen=True)
class Replacement:
    """A forward that computes what a module's own does, by calling `op`.

    `options` are the op's arguments after its tensors, and `width` is the last size of its first
    one, where that is fixed. `repeated_angles` says that it needs a cos and a sin whose halves are
    equal.
    """

    op: Op[..., Any]
    options: tuple[Any, ...]
    forward: Forward
    width: int | None = None
    repeated_angles: bool = False


def weight_of(module: nn.Module) -> Tensor | None:
    """A parameter that shows the module's dtype and device, unless all are quantised."""
    return next((each.detach() for each in module.parameters() if each.dtype in DTYPES), None)


def stock_class(module: nn.Module) -> Any:
    """The class that the module has when it is not patched."""
    return vars(type(module)).get("_opstrata_stock", type(module))
