"""The private torch names that the verifier needs, each with its reason."""

from typing import Any

import torch

# The only way to see each aten op that a reference runs, after composites have been expanded.
from torch.utils._python_dispatch import TorchDispatchMode

# torch's own walker of nested arguments, which has no public name yet.
from torch.utils._pytree import (
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# torch.ops hands these out, and gives their classes no public name.
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket


class DispatchMode(TorchDispatchMode):
    """A mode that sees each aten op."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op imports Dynamo, which takes seconds.


def schema_of(overload: Any) -> Any:
    """Names, defaults and alias annotations are nowhere else."""
    return overload._schema


def has_kernel(overload: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key))


def call_under_modes(overload: Any, arguments: dict[str, Any]) -> Any:
    """Call an overload with function modes left on in its body.

    A plain call hands itself to each mode, and a mode is off while it handles a call.
    """
    return torch._C._dispatch_call_boxed(overload._handle, **arguments)


def has_storage(tensor: torch.Tensor) -> bool:
    """One that `vmap` has wrapped has none, and asking for it raises."""
    return bool(torch._C._has_storage(tensor))


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, this tells empty tensors and meta tensors apart."""
    return int(tensor.untyped_storage()._cdata)


def rewrite_unnoticed(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """As a raw kernel or a CUDA graph writes: the version counter stays."""
    tensor.data.copy_(values)


def version_of(tensor: torch.Tensor) -> int:
    """Goes up at each write by torch, even one that changes no value."""
    return tensor._version


def is_python_node(node: Any) -> bool:
    """Whether this node of an autograd graph runs a backward that someone wrote in Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def inductor(graph: Any, inputs: Any) -> Any:
    """Wrapping a backend needs the function, and torch.compile takes only its name."""
    return torch._dynamo.lookup_backend("inductor")(graph, inputs)


def forget_compiled(function: Any) -> None:
    """torch.compiler.reset would also drop the user's compiled code."""
    torch._C._dynamo.eval_frame.reset_code(function.__code__)


def import_compiler() -> None:
    """It takes seconds, which a process that forks should spend once and not in each child."""
    import torch._dynamo  # noqa: F401
