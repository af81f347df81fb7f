"""What an op remembers between calls: which kernel serves them, and which may skip the dispatcher.

A `Plan` says how to find the kernel for calls with certain dtypes, devices and ranks. A `Route`
pairs a plan with a guard, which passes for tensors for which the dispatcher would only run the
kernel. `Routes` holds both for one op, and there is one more of it for each kernel that `use()` has
forced.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from opstrata.core import _torch
from opstrata.core._spec import Function

Arguments = Mapping[str, Any]
Guard = Callable[..., bool]
# A test of the call's arguments, or None for one that always passes, and the function to run then.
Step = tuple[Function | None, Function]

# Each guard that misses costs a twentieth of a dispatch, and a lookup by key four times that.
_RECENT = 3
_LOOKUPS_PER_PROMOTION = 64
_MOST_KEYS = 512
_MOST_ROUTES_PER_KEY = 16  # They differ in their devices, types, gradients or repeated tensors.


class Plan:
    """How to find the function that serves a call.

    Attributes:
        steps: The first whose test passes serves. The last always does.
        only: The function, if one serves every such call.
        limit: A profile's token count, if the first step tests only that the op's first tensor has
            at most so many rows. A call tests that inline.
        up_to_limit: The function for so many rows or fewer.
        above_limit: The function for more, if one serves them all.
    """

    __slots__ = ("above_limit", "limit", "only", "steps", "up_to_limit")

    def __init__(self, steps: Sequence[Step], limit: int | None = None) -> None:
        self.steps, self.limit = tuple(steps), limit
        self.only = _unconditional(steps)
        self.up_to_limit, self.above_limit = steps[0][1], _unconditional(steps[1:])


def _unconditional(steps: Sequence[Step]) -> Function | None:
    return steps[0][1] if steps and steps[0][0] is None else None


# The guard, whether none of its tensors requires a gradient, the plan's `only`, and the plan. It is
# a bare tuple because Python unpacks no other kind as quickly.
Route = tuple[Guard | None, bool, Function | None, Plan | None]
_NO_ROUTE: Route = (None, False, None, None)
_NEVER_TAKEN: Route = (lambda *tensors: False, False, None, None)


class _Absent(Tensor):
    """Stands in for None under a guard. Its type matches no real argument."""


_PLAIN_TYPES = (Tensor, torch.nn.Parameter, _Absent)
_absent: list[Tensor] = []


def stand_ins(count: int) -> list[Tensor]:
    """One for each position, since a guard fails when it sees a tensor twice."""
    while len(_absent) < count:
        _absent.append(torch.empty(0, device="cpu").as_subclass(_Absent))
    return _absent


class Routes:
    """The plans and the routes of one op, with one kernel forced or with none.

    Args:
        make_plan: Works out the plan for a call.
        runs_body: Whether the dispatcher runs the op's own body for tensors of this backend.

    Attributes:
        first: The route that a call tries first.
        recent: Those that it tries next, before it asks `find`.
        plans: For calls that come through the dispatcher, by their dtypes, devices and ranks.
    """

    __slots__ = (
        "_by_key",
        "_lock",
        "_lookups",
        "_make_plan",
        "_runs_body",
        "first",
        "plans",
        "recent",
    )

    def __init__(
        self, make_plan: Callable[[Arguments], Plan], runs_body: Callable[[str], bool]
    ) -> None:
        self._make_plan, self._runs_body = make_plan, runs_body
        self._lock = threading.Lock()
        self._lookups = 0
        self.forget()

    def forget(self) -> None:
        """New tables and not cleared ones, so that a plan in the making lands in the old."""
        with self._lock:
            self.first = _NEVER_TAKEN
            self.recent: tuple[Route, ...] = ()
            self.plans: dict[Hashable, Plan] = {}
            self._by_key: dict[Hashable, tuple[Route, ...]] = {}

    def add_plan(self, key: Hashable, arguments: Arguments) -> Plan:
        plans = self.plans
        if len(plans) >= _MOST_KEYS:
            plans.clear()
        plan = plans[key] = self._make_plan(arguments)
        return plan

    def find(self, tensors: Sequence[Any], arguments: Arguments) -> Route:
        """The route for a call that missed the recent ones. One with no guard means none."""
        facts: list[object] = []
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES:
                return _NO_ROUTE
            facts += tensor.dtype, tensor.ndim
        table, key = self._by_key, tuple(facts)
        for route in table.get(key, ()):
            if route[0](*tensors):  # type: ignore[misc]
                self._lookups += 1
                if self._lookups % _LOOKUPS_PER_PROMOTION == 0:
                    self._promote(route, table)
                return route
        route = self._new_route(tensors, arguments)
        if route is not _NO_ROUTE:
            if len(table) >= _MOST_KEYS:
                table.clear()
            table[key] = (route, *table.get(key, ()))[:_MOST_ROUTES_PER_KEY]
            self._promote(route, table)
        return route

    def _promote(self, route: Route, table: object) -> None:
        with self._lock:
            if table is not self._by_key:  # It was forgotten meanwhile.
                return
            if self.first is not _NEVER_TAKEN:
                self.recent = (self.first, *self.recent)[:_RECENT]
            self.first = route

    def _new_route(self, tensors: Sequence[Tensor], arguments: Arguments) -> Route:
        given = [tensor for tensor in tensors if type(tensor) is not _Absent]
        no_grads = not any(tensor.requires_grad for tensor in given)
        if not given or (torch.is_grad_enabled() and not no_grads):
            return _NO_ROUTE
        for tensor in given:
            backend = _torch.plain_backend(tensor)
            if backend is None or not self._runs_body(backend):
                return _NO_ROUTE
        guard = _guard_on(tensors)
        if guard is None:
            return _NO_ROUTE
        plan = self._make_plan(arguments)
        return guard, no_grads, plan.only, plan


def _guard_on(tensors: Sequence[Tensor]) -> Guard | None:
    """torch's guard fails for a tensor that it sees twice, so repeats are compared by identity."""
    ids = [id(tensor) for tensor in tensors]
    repeats = [(at, ids.index(each)) for at, each in enumerate(ids) if ids.index(each) != at]
    if not repeats:
        return _torch.guard_on(tensors)
    distinct = [at for at, each in enumerate(ids) if ids.index(each) == at]
    check = _torch.guard_on([tensors[at] for at in distinct])
    if check is None:
        return None
    # With one index, itemgetter would give the member and not a tuple.
    pick = operator.itemgetter(*distinct) if len(distinct) > 1 else operator.itemgetter(slice(1))

    def guard(*given: Any) -> bool:
        for repeat, original in repeats:
            if given[repeat] is not given[original]:
                return False
        return check(*pick(given))

    return guard


class UseBlock:
    """One `with op.use(kernel)` block. The outermost stands for no block, and forces nothing.

    Attributes:
        kernel: The name that is forced, if any.
        routes: Those that go with it.
        outer: The block in which this one began.
        is_open: False once it has ended. Then it follows the nearest outer block that has not.
    """

    __slots__ = ("__weakref__", "is_open", "kernel", "outer", "routes")

    def __init__(self, kernel: str | None, routes: Routes, outer: "UseBlock | None" = None) -> None:
        self.kernel, self.routes, self.outer, self.is_open = kernel, routes, outer, True

    def follow_outer_block(self) -> None:
        while self.outer is not None and not self.outer.is_open:
            self.outer = self.outer.outer
        assert self.outer is not None  # The outermost never ends.
        self.kernel, self.routes = self.outer.kernel, self.outer.routes


class UseBlocks:
    """Which kernel of one op is forced, in each thread and each asyncio task.

    Args:
        name: The op's.
        make_routes: Makes the empty routes for a forced kernel's name, or for None.

    Attributes:
        current: Gives the caller's `UseBlock`.
    """

    def __init__(self, name: str, make_routes: Callable[[str | None], Routes]) -> None:
        self._make_routes = make_routes
        self._lock = threading.RLock()
        self._ended: weakref.WeakSet[UseBlock] = weakref.WeakSet()
        self._routes: dict[str | None, Routes] = {None: make_routes(None)}
        self._variable = ContextVar(name, default=UseBlock(None, self._routes[None]))  # noqa: B039
        self.current: Callable[[], UseBlock] = self._variable.get

    @contextmanager
    def forcing(self, kernel: str) -> Iterator[None]:
        routes = self._routes.get(kernel)
        if routes is None:  # Another thread may be making them too, and the first to finish wins.
            routes = self._routes.setdefault(kernel, self._make_routes(kernel))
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
