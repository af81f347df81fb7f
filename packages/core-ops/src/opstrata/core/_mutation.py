"""Keep the compiler from changing what a mutating op does. It has three faults.

It passes a mutated view as its base tensor and an offset, and Inductor takes a symbolic offset for
0. So `write(kv[0], kv[1])` would write both views in one place.

A graph may keep where its inputs started in their storage, and is used again for inputs that start
elsewhere. So a step for `cache[1]` would write to `cache[0]`.

Inductor also removes a copy that it thinks changes nothing, and then mutates in place. So
`shift(x.clone(), x)` would become `shift(x, x)`.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opstrata.core import _torch, _torch_compile
from opstrata.core._results import map_tensors, tensors_in
from opstrata.core._schema import Schema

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


def mend_offsets(schema: Schema, arguments: Mapping[str, Any]) -> list[int]:
    """Called from the op's fake. Returns the inputs' offsets for which alone the graph is right."""
    offsets = []
    for tensor in tensors_in(arguments[name] for name in schema.mutated):
        if tensor.layout is not torch.strided:
            continue
        offset = tensor.storage_offset()
        if isinstance(offset, torch.SymInt) or (offset and _torch_compile.tracing_context()):
            _torch_compile.lower_storage_offsets()
        if _torch_compile.dynamo_is_tracing():
            offsets += _torch_compile.guard_offsets_that_graphs_keep(tensor)
    return offsets


def keep_copies(name: str, schema: Schema, library: torch.library.Library) -> None:
    """Have each input that is a copy of a mutated one, or its original, copied opaquely."""
    if not schema.mutated or len(schema.mutated) == len(schema.tensors):
        return
    _define_copy()

    def functionalize(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip((parameter.name for parameter in schema.parameters), args, strict=False))
        written = list(tensors_in((given | kwargs).get(each) for each in schema.mutated))

        def kept(tensor: Tensor) -> Tensor:
            if not any(_may_be_merged(tensor, other) for other in written):
                return tensor
            with mode:
                return torch.ops.opstrata_core.copy(tensor)  # type: ignore[no-any-return]

        for values in (given, kwargs):
            for parameter in values.keys() - schema.mutated:
                values[parameter] = map_tensors(kept, values[parameter])
        return mode.__torch_dispatch__(func, types, tuple(given.values()), kwargs)

    mode = _torch_compile.functionalizing_mode()
    torch.library.register_torch_dispatch(name, mode, functionalize, lib=library)


def _may_be_merged(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have memory of their own now, and may not once copies are removed."""
    one, other = _torch_compile.traced_node(first), _torch_compile.traced_node(second)
    if one is None or other is None:
        return False
    if _torch.shares_storage(first, second):
        return False
    return not _sources(one).isdisjoint(_sources(other))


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


@cache
def _define_copy() -> torch.library.Library:
    library = torch.library.Library("opstrata_core", "FRAGMENT")
    library.define("copy(Tensor x) -> Tensor")
    library.impl("copy", Tensor.clone, "CompositeExplicitAutograd")
    torch.library.register_fake("opstrata_core::copy", torch.empty_like, lib=library)
    return library
