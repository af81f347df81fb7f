"""Which kernel `op.use()` has forced. Each forced kernel has routes of its own."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opstrata.core._calling.routes import Routes


@dataclass(eq=False)
class UseBlock:
    """One `with op.use(kernel)` block. The outermost stands for no block, and forces nothing.

    One that has ended follows the nearest outer block that is still open.
    """

    kernel: str | None
    routes: Routes
    outer: "UseBlock | None" = None
    is_open: bool = True

    def follow_outer_block(self) -> None:
        while self.outer is not None and not self.outer.is_open:
            self.outer = self.outer.outer
        assert self.outer is not None  # The outermost never ends.
        self.kernel, self.routes = self.outer.kernel, self.outer.routes


class UseBlocks:
    """Which kernel of one op is forced, in each thread and each asyncio task.

    `make_routes` makes the empty routes for a forced kernel's name, or for None.
    """

    def __init__(self, name: str, make_routes: Callable[[str | None], Routes]) -> None:
        self._make_routes = make_routes
        self._lock = threading.RLock()
        self._ended: weakref.WeakSet[UseBlock] = weakref.WeakSet()
        self._routes: dict[str | None, Routes] = {None: make_routes(None)}
        self._variable = ContextVar(name, default=UseBlock(None, self._routes[None]))  # noqa: B039
        self.current: Callable[[], UseBlock] = self._variable.get

    @contextmanager
    def forcing(self, kernel: str | None, routes: Routes | None = None) -> Iterator[None]:
        routes = routes or self._routes.setdefault(kernel, self._make_routes(kernel))
        previous = self.current()
        block = UseBlock(kernel, routes, previous)
        self._variable.set(block)
        try:
            yield
        finally:
            if self.current() is block:
                self._variable.set(previous)
            # A task that was started in the block has a copy of the variable, and may outlive it.
            with self._lock:
                block.is_open = False
                self._ended.add(block)
                for ended in list(self._ended):
                    ended.follow_outer_block()

    def forget(self) -> None:
        for routes in list(self._routes.values()):
            routes.forget()
