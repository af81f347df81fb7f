"""torch's disk caches serve a graph that was built for an op's earlier self.

Their key holds nothing of a custom op but its name (pytorch#187319 and #144344; torch 2.11 to
2.16). So the key of a graph with an op of ours gets a digest of every op's schema, fake and
backward, and what the fakes answered. The answers cover edits that reading the code cannot see,
such as a dtype taken from a settings object.
"""

import functools
from collections.abc import Callable
from typing import Any

from opstrata.core._compiler.traced import TracedCall, dynamo_is_tracing, facts_of, holds_op
from opstrata.core._schema.results import tensors_in
from opstrata.core._torch.tracing import inductor_config, tracing_context

_REVISION = 4  # Of what this package makes of a graph.


def on_trace(call: TracedCall) -> None:
    _extend_keys(call.describe_ops)
    # Later stages run only on a cache miss, so their answers must stay out of the key.
    if dynamo_is_tracing():
        for each in tensors_in([call.result]):
            answer = each.dtype, each.device, tuple(each.shape), each.stride()
            facts_of[tracing_context()].append(str(answer))


@functools.cache
def _extend_keys(describe_ops: Callable[[], str]) -> None:
    try:
        # All of its attributes go into the key of Inductor's cache, and of AOTAutograd's.
        from torch._inductor.codecache import FxGraphHashDetails
    except ImportError:
        inductor_config().fx_graph_cache = False  # Slower, but never stale.
        return
    own = FxGraphHashDetails.__init__

    @functools.wraps(own)
    def extended(details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        own(details, gm, *args, **kwargs)
        context = tracing_context()
        facts = None if context is None else facts_of.get(context)
        if facts is not None or (gm is not None and holds_op(gm)):
            details.opstrata = str((_REVISION, describe_ops(), facts or []))

    FxGraphHashDetails.__init__ = extended  # type: ignore[method-assign, assignment]
