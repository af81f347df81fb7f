"""Inductor removes a copy that it thinks changes nothing, and then mutates in place.

So `shift(x.clone(), x)` would become `shift(x, x)` (torch 2.11 to 2.16). An input that may be such
a copy of a mutated one, or its original, is copied by an op that Inductor cannot see into.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from opstrata.core._compiler.traced import TracedCall
from opstrata.core._schema.results import map_tensors, tensors_in
from opstrata.core._schema.schema import Schema
from opstrata.core._torch.dispatch import shares_storage

# The ops, other than views, that Inductor may replace by an operand.
_MAY_BE_REMOVED = frozenset(
    """
    clone copy device_put _unsafe_view cat stack repeat
    constant_pad_nd slice_scatter select_scatter as_strided_scatter pow ceil floor round trunc
    """.split()  # noqa: SIM905
)
_CASTS = frozenset(["_to_copy", "convert_element_type"])  # Removed if they lead back to a dtype.
_ARITHMETIC = frozenset(["add", "sub", "mul", "div"])  # Removed if the other operand is 0 or 1.
_UNIFORM = frozenset(["zeros", "ones", "full", "scalar_tensor"])
_schemas: dict[str, Schema] = {}  # Of the ops that have the rule below.


def on_trace(call: TracedCall) -> None:
    name, schema = call.overload.name(), call.spec.schema
    if not schema.mutated:
        return
    if name not in _schemas:
        torch.library.register_torch_dispatch(name, FunctionalTensorMode, _keep_copies)
    _schemas[name] = schema  # A reload may have changed it.


def _keep_copies(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs where the compiler replaces a mutating op by a pure one."""
    schema = _schemas[func.name()]
    given = dict(zip(schema.signature.parameters, args, strict=False))
    written = tensors_in((given | kwargs).get(each) for each in schema.mutated)

    def kept(tensor: Tensor) -> Tensor:
        if not any(_may_be_merged(tensor, other) for other in written):
            return tensor
        with mode:
            return torch.ops.opstrata_core.copy(tensor)  # type: ignore[no-any-return]

    for values in (given, kwargs):
        for parameter in values.keys() - schema.mutated:
            values[parameter] = map_tensors(kept, values[parameter])
    return mode.__torch_dispatch__(func, types, tuple(given.values()), kwargs)


def _may_be_merged(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have memory of their own now, and may not once copies are removed."""
    one, other = _node_of(first), _node_of(second)
    if one is None or other is None or shares_storage(first, second):
        return False
    return not _sources(one).isdisjoint(_sources(other))


def _node_of(tensor: Tensor) -> Node | None:
    """The graph's node for the tensor's current value, if a graph is being built."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def _sources(node: Node) -> set[Node]:
    """The node, and each that it may turn out to be a view of."""
    found, waiting = set(), [node]
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += _possible_replacements(node)
    return found


def _possible_replacements(node: Node) -> Iterator[Node]:
    name = _name_of(node)
    if name in _MAY_BE_REMOVED or getattr(node.target, "is_view", False):
        yield from (
            each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)
        )
    elif name in _CASTS:
        source = node.all_input_nodes[0]
        while source.meta["val"].dtype != node.meta["val"].dtype and _name_of(source) in _CASTS:
            source = source.all_input_nodes[0]
        if source.meta["val"].dtype == node.meta["val"].dtype:
            yield source
    elif name == "getitem":  # One of the views that a split gives.
        yield from (each for each in node.all_input_nodes if getattr(each.target, "is_view", False))
    elif name in _ARITHMETIC:
        for operand, other in (node.args[:2], node.args[1::-1]):
            if isinstance(operand, Node) and _may_be_neutral(other):
                yield operand


def _may_be_neutral(operand: object) -> bool:
    if isinstance(operand, Node):
        names = (_name_of(each) for each in _sources(operand))
        return any(name.removeprefix("new_").removesuffix("_like") in _UNIFORM for name in names)
    return isinstance(operand, int | float) and operand in (0, 1)


def _name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]
