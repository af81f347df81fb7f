"""What the workarounds are told of a trace. Each leaves alone a graph that has no op of ours."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from opstrata.core._schema.results import tensors_in
from opstrata.core._schema.schema import Spec
from opstrata.core._torch.dispatch import find
from opstrata.core._torch.handles import OpOverload, OpOverloadPacket

# Every op of ours that has been traced, by its name.
traced_ops: dict[str, OpOverload] = {}
# For each compilation that has traced one: what its code depends on, beside its graph.
facts_of: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class TracedCall:
    """A call of an op on fake tensors. `describe_ops` gives a digest of all ops."""

    overload: OpOverload
    spec: Spec
    arguments: Mapping[str, Any]
    result: Any
    describe_ops: Callable[[], str]

    @property
    def mutated(self) -> Iterator[Tensor]:
        tensors = tensors_in(self.arguments[name] for name in self.spec.schema.mutated)
        return (each for each in tensors if each.layout is torch.strided)


def dynamo_is_tracing() -> bool:
    """Whether Dynamo has made the call. Unlike the later stages, it runs even if a cache hits."""
    current = find("_dynamo.utils.get_current_node")
    return current is not None and current() is not None


def op_at(node: fx.Node) -> OpOverload | None:
    """The op of ours that this node calls, be it inside a wrapper such as `auto_functionalized`."""
    for each in (node.target, *node.args[:2]):
        if isinstance(each, OpOverload | OpOverloadPacket):
            name = str(each).removesuffix(".default").replace(".", "::", 1)
            if name in traced_ops:
                return traced_ops[name]
    return None


def holds_op(module: torch.nn.Module) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
    return any(op_at(node) for graph in graphs for node in graph.nodes)


@functools.cache
def lower_with(lowering: Callable[..., Any], target: Any) -> None:
    """In graphs that hold an op of ours, `lowering(node, Inductor's way, args)` lowers `target`."""
    from torch._inductor.graph import GraphLowering

    own = GraphLowering.call_function

    def call_function(graph: Any, called: Any, args: Any, kwargs: Any) -> Any:
        if called is target and holds_op(graph.module):
            return lowering(
                graph.current_node, lambda *given: own(graph, called, given, kwargs), args
            )
        return own(graph, called, args, kwargs)

    GraphLowering.call_function = call_function  # type: ignore[method-assign, assignment]


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number
