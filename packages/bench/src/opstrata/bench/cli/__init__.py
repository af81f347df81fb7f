"""The commands that this package adds to `opstrata`."""

from opstrata.bench.cli import _bench, _compare, _inspect, _tune

COMMANDS = {
    "info": _inspect.info,
    "list": _inspect.list_,
    "explain": _inspect.explain,
    "bench": _bench.bench,
    "tune": _tune.tune,
    "compare": _compare.compare,
}
