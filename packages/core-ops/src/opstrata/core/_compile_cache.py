"""Keep torch.compile's disk caches from serving a graph built for an op's earlier self.

Their key holds the graph and Inductor's configuration, but nothing about a custom op beyond its
name. So each compilation adds one configuration entry: a digest of every op's schema, fake and
backward, and of what the fakes answered while Dynamo traced this graph. The answers cover edits
that reading the code cannot see, such as a dtype taken from a settings object.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from opstrata.core import _torch_compile
from opstrata.core._fingerprint import fingerprint
from opstrata.core._results import map_tensors

_ENTRY = "opstrata"
_REVISION = 3  # Of what this package makes of a graph.
_current = threading.local()


def stamp(context: object, describe_ops: Callable[[], str], result: Any) -> None:
    """Called from each fake that runs inside a compilation, with all that it has found."""
    if getattr(_current, "context", lambda: None)() is not context:
        _current.context, _current.digest = weakref.ref(context), f"{_REVISION}:{describe_ops()}"
    # Later stages run only on a cache miss, so their answers must stay out of the key.
    if _torch_compile.dynamo_is_tracing():
        answer = map_tensors(lambda t: (t.dtype, t.device, tuple(t.shape), t.stride()), result)
        _current.digest = fingerprint([_current.digest, str(answer)])
    config = _torch_compile.inductor_config()
    entries = getattr(config, "unsafe_marked_cacheable_functions", None)
    if entries is None:
        config.fx_graph_cache = False  # Slower, but never stale.
    elif entries.get(_ENTRY) != _current.digest:
        config.unsafe_marked_cacheable_functions = {**entries, _ENTRY: _current.digest}
