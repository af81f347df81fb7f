"""What an op remembers between calls: which kernel serves them, and which may skip the dispatcher.

A `Plan` says how to find the kernel for calls with certain dtypes, devices and ranks. A `Route`
pairs a plan with a guard, which passes for tensors for which the dispatcher would only run the
kernel. `Routes` holds both for one op.
"""

import operator
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.core._schema.results import tensors_in
from opstrata.core._schema.schema import Function
from opstrata.core._torch import dispatch

Arguments = Mapping[str, Any]
Guard = Callable[..., bool]
# A test of the call's arguments, or None for one that always passes, and the function to run then.
Step = tuple[Function | None, Function]
Plan = Sequence[Step]  # The first step whose test passes serves. The last has no test.

# Each guard that misses costs a twentieth of a dispatch, and a lookup by key four times that.
_RECENT = 3
_LOOKUPS_PER_PROMOTION = 64
_MOST_KEYS = 512
_MOST_ROUTES_PER_KEY = 16  # They differ in their devices, types, gradients or repeated tensors.


# The guard, whether none of its tensors requires a gradient, the plan's function if it has
# only one, and the plan. It is a bare tuple because Python unpacks no other kind as quickly.
Route = tuple[Guard | None, bool, Function | None, Plan | None]
_NO_ROUTE: Route = (None, False, None, None)
_NEVER_TAKEN: Route = (lambda *tensors: False, False, None, None)


class Absent(Tensor):
    """Stands in for None under a guard. Each parameter has its own, as a guard refuses a repeat."""


_PLAIN_TYPES = (Tensor, torch.nn.Parameter, Absent)


class Routes:
    """The plans and the routes of one op, with one kernel forced or with none.

    `runs_body` says whether the dispatcher runs the op's own body for tensors of a backend.

    Attributes:
        first: The route that a call tries first.
        recent: Those that it tries next, before it asks `find`.
    """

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
            self._plans: dict[Hashable, Plan] = {}
            self._by_key: dict[Hashable, tuple[Route, ...]] = {}

    def plan_for(self, arguments: Arguments) -> Plan:
        """For a call that has come through the dispatcher."""
        plans, key = self._plans, tuple(map(_facts_of, arguments.values()))
        if key not in plans and len(plans) >= _MOST_KEYS:
            plans.clear()
        plan = plans[key] = plans.get(key) or self._make_plan(arguments)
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
        given = [tensor for tensor in tensors if type(tensor) is not Absent]
        no_grads = not any(tensor.requires_grad for tensor in given)
        if not given or (torch.is_grad_enabled() and not no_grads):
            return _NO_ROUTE
        for tensor in given:
            backend = dispatch.plain_backend(tensor)
            if backend is None or not self._runs_body(backend):
                return _NO_ROUTE
        plan = self._make_plan(arguments)
        return _guard_on(tensors), no_grads, plan[0][1] if len(plan) == 1 else None, plan


def _facts_of(argument: Any) -> Hashable:
    """What a plan depends on."""
    if isinstance(argument, torch.device):
        return argument
    return tuple([(each.dtype, each.device, each.ndim) for each in tensors_in([argument])])


def _guard_on(tensors: Sequence[Tensor]) -> Guard:
    """torch's guard fails for a tensor that it sees twice, so repeats are compared by identity."""
    ids = [id(tensor) for tensor in tensors]
    repeats = [(at, ids.index(each)) for at, each in enumerate(ids) if ids.index(each) != at]
    if not repeats:
        return dispatch.guard_on(tensors)
    distinct = [at for at, each in enumerate(ids) if ids.index(each) == at]
    check = dispatch.guard_on([tensors[at] for at in distinct])
    # With one index, itemgetter would give the member and not a tuple.
    pick = operator.itemgetter(*distinct) if len(distinct) > 1 else operator.itemgetter(slice(1))

    def guard(*given: Any) -> bool:
        for repeat, original in repeats:
            if given[repeat] is not given[original]:
                return False
        return check(*pick(given))

    return guard
