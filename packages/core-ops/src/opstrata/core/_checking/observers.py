"""Watch every real call of every op, at no cost while nobody does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opstrata.core._registry.definition import Definition, Watcher, watchers
from opstrata.core._registry.table import forget_plans, lock


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    with lock:
        watchers.append(watcher)
        forget_plans()
    try:
        yield
    finally:
        with lock:
            watchers.remove(watcher)
            forget_plans()


@contextmanager
def observe_calls(observer: Callable[[str, Mapping[str, Any]], None]) -> Iterator[None]:
    """Within the block, tell `observer` of each op call before its kernel runs, on any thread.

    Calls from compiled graphs are seen. Tracing, inlined references and replays of a CUDA graph
    run no kernel from Python, and are not.

    Args:
        observer: Takes the op's full name, and the call's arguments by name.
    """

    def watcher(definition: Definition, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        observer(definition.name, arguments)
        return run()

    with watching(watcher):
        yield
