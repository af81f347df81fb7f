"""Dynamo has no guard on where an input starts in its storage (torch 2.11 to 2.16).

Yet a graph may keep that offset, and so a step for `cache[1]` would write to `cache[0]`. Inductor
keeps it for inputs that overlap, which it merges at fixed distances, and aot_eager for any view.
"""

from typing import Any

from torch import Tensor
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator

from opstrata.core._compiler.traced import TracedCall, dynamo_is_tracing, facts_of
from opstrata.core._torch.dispatch import shares_storage
from opstrata.core._torch.tracing import tracing_context


def on_trace(call: TracedCall) -> None:
    for tensor in call.mutated if dynamo_is_tracing() else ():
        for each in _inputs_with_kept_offsets(tensor):
            offset = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
            facts_of[tracing_context()].append(f"offset {each.example.storage_offset()}")


def _inputs_with_kept_offsets(mutated: Tensor) -> list[Any]:
    output: Any = InstructionTranslator.current_tx().output
    inputs = []
    # A nested region has a graph of its own, but only the outermost has the function's inputs.
    for node in output.root_tracer.graph.find_nodes(op="placeholder"):
        each = node.meta.get("grapharg")
        if each and isinstance(each.fake_tensor, Tensor):
            if shares_storage(each.fake_tensor, mutated):
                inputs.append(each)
    is_view = all(each.fake_tensor is not mutated for each in inputs)
    if is_view and "aot_eager" in str(getattr(output.compiler_fn, "_compiler_name", "")):
        return inputs
    overlapping = compute_overlapping_tensors([each.example for each in inputs], False)
    return [inputs[index] for index in overlapping]
