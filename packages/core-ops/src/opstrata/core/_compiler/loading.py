"""Run the workarounds, and turn off any that this release of torch lacks a private name for."""

import warnings
from importlib import import_module
from typing import Any

import torch

from opstrata.core._compiler.traced import TracedCall, facts_of, traced_ops
from opstrata.core._schema.schema import Spec
from opstrata.core._torch.handles import OpOverload
from opstrata.core._torch.tracing import tracing_context

# Each is a module here with a function `on_trace`, and what may happen without it.
WORKAROUNDS = {
    "stale_caches": "its disk caches may serve a graph for an op as it was before an edit",
    "stale_frames": "a change to an op drops all compiled code",
    "lost_offsets": "with dynamic shapes, an op may write to a view at the wrong place",
    "doubled_offsets": "an op may write to a view of an input at the wrong place",
    "moved_inputs": "an op may write to the slice of a tensor that an earlier call was given",
    "removed_copies": "an op that overwrites a tensor may get that tensor in place of its copy",
    "merged_draws": "two calls of a random op may give the same numbers",
    "changing_floats": "each new value of a float is compiled anew",
}
_turned_off: set[str] = set()


def on_trace(call: TracedCall) -> None:
    traced_ops[call.overload.name()] = call.overload
    facts_of.setdefault(tracing_context(), [])
    for workaround in WORKAROUNDS:
        _run(workaround, "on_trace", call)


def changing_floats(overload: OpOverload, spec: Spec) -> Any:
    """The op's `ChangingFloats`, or None."""
    return _run("changing_floats", "floats_of", overload, spec) if spec.schema.floats else None


def forget_compiled_code(op_name: str) -> None:
    _run("stale_frames", "forget", op_name)
    if "stale_frames" in _turned_off:
        torch.compiler.reset()


def _run(workaround: str, function: str, *arguments: Any) -> Any:
    if workaround in _turned_off:
        return None
    try:
        return getattr(import_module(f"{__package__}.{workaround}"), function)(*arguments)
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        _turned_off.add(workaround)
        warnings.warn(
            f"opstrata's workaround {workaround} does not fit torch {torch.__version__} "
            f"({error!r}), and is off. As with any custom op, {WORKAROUNDS[workaround]}.",
            stacklevel=2,
        )
        return None
