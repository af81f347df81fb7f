"""torch merges two calls of a random op that have the same arguments (torch 2.11 to 2.16).

Its pass for common subexpressions spares a list of aten's ops, and from 2.16 those that had the tag
`nondeterministic_seeded` when they were defined. So there an op of ours passes for `aten.rand`.
"""

import functools
from typing import Any

import torch

from opstrata.core._compiler.traced import TracedCall, op_at

_RANDOM = torch.Tag.nondeterministic_seeded


def on_trace(call: TracedCall) -> None:
    if _RANDOM in call.overload.tags:
        _spare_random_ops()


@functools.cache
def _spare_random_ops() -> None:
    from torch._functorch import compile_utils

    own = compile_utils.get_aten_target

    def get_aten_target(node: torch.fx.Node) -> Any:
        op = op_at(node)
        return torch.ops.aten.rand if op is not None and _RANDOM in op.tags else own(node)

    compile_utils.get_aten_target = get_aten_target
