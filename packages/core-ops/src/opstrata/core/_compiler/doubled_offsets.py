"""Inductor adds an input's own storage offset to that of a view of it again (before torch 2.13).

So `write(layer[0], layer[1])` would write beyond `layer`, if that is itself a slice of a cache.
"""

from typing import Any

import torch

from opstrata.core._compiler.traced import TracedCall, expression_of, lower_with


def on_trace(call: TracedCall) -> None:
    offsets = (each.storage_offset() for each in call.mutated)
    if torch.__version__ < "2.13" and any(type(each) is not int or each for each in offsets):
        lower_with(_view, torch.ops.aten.as_strided.default)


def _view(node: Any, as_strided: Any, args: Any) -> Any:
    view, base = as_strided(*args), node.args[0]
    if base.op != "placeholder" or len(args) < 4 or args[3] is None:
        return view
    if (view.get_layout().offset - args[3]).expand() != 0:  # A patch release has mended it.
        return view
    return as_strided(*args[:3], args[3] - expression_of(base.meta["val"].storage_offset()))
