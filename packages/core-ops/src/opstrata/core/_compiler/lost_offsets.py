"""Inductor takes a symbolic storage offset for 0 (pytorch#198068; torch 2.11 to 2.16).

A mutated view is passed as its base and an offset. So with dynamic shapes, `write(kv[0], kv[1])`
would write both views in one place.
"""

from typing import Any

import torch

from opstrata.core._compiler.traced import TracedCall, expression_of, lower_with


def on_trace(call: TracedCall) -> None:
    if any(isinstance(each.storage_offset(), torch.SymInt) for each in call.mutated):
        lower_with(_offset, torch.ops.aten.sym_storage_offset.default)


def _offset(node: torch.fx.Node, *_: Any) -> Any:
    return expression_of(node.meta["val"])
