"""Choose a kernel for a call, and say why.

`plan` and `explain` walk the same candidates with the same tests. `plan` settles whatever dtypes
and devices decide, once, and leaves the rest as predicates for each call.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.core import _codegen, _definition, _settings, _torch
from opstrata.core._definition import Definition, Function, Steps
from opstrata.core._kernel import REFERENCE, Kernel
from opstrata.core._plugins import load_plugins
from opstrata.core._profile import Rule
from opstrata.core._results import settle, tensors_in
from opstrata.core._spelling import did_you_mean
from opstrata.platforms import Platform, get_platform

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Explanation:
    """`selected` is None when a forced kernel cannot serve, so that the call would raise."""

    op: str
    platform: Platform
    selected: str | None
    decided_by: str
    reasons: Mapping[str, str]  # Why each other kernel lost.

    def __str__(self) -> str:
        winner = self.selected or "no kernel"
        width = max(map(len, self.reasons), default=0)
        lines = [f"{self.op} on {self.platform.name}: {winner}, by {self.decided_by}"]
        lines += [f"  {name:<{width}}  {reason}" for name, reason in self.reasons.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Candidate:
    kernel: Kernel
    decided_by: str
    forced: bool = False
    rule: Rule | None = None


class Selector:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._thread = threading.local()
        self._in_use: Counter[str] = Counter()
        self.registered: dict[str, Kernel] = {}

    @property
    def kernels(self) -> dict[str, Kernel]:
        load_plugins()
        ranked = sorted(self.registered.values(), key=lambda k: (-k.priority, k.name))
        reference = Kernel(REFERENCE, self._definition.spec.function, priority=0)
        return {kernel.name: kernel for kernel in (*ranked, reference)}

    def find(self, name: str, asked_by: str) -> Kernel:
        kernels = self.kernels
        if name not in kernels:
            raise ValueError(
                f"{asked_by} names the kernel {name!r}, but {self._definition.name} has only "
                f"{', '.join(kernels)}.{did_you_mean(str(name), kernels)}"
            )
        return kernels[name]

    @contextmanager
    def use(self, name: str) -> Iterator[None]:
        previous, self._thread.forced = self._forced_here(), name
        self._count_use(name, 1)
        try:
            yield
        finally:
            self._thread.forced = previous
            self._count_use(name, -1)

    def plan(self, arguments: Arguments) -> Steps:
        platform = _platform_of(arguments)
        steps: list[tuple[Function | None, Function]] = []
        for name in list(self._in_use):
            # Plans are shared by all threads, so each `use` becomes a test of the caller.
            candidate = _Candidate(self.find(name, "use()"), "use()", forced=True)
            accepts, run = self._step(candidate, arguments, platform)
            test = "_op_forced() == _op_name" + " and _op_accepts(...)" * (accepts is not None)
            mine = self._predicate(test, forced=self._forced_here, name=name, accepts=accepts)
            steps.append((mine, run))
        served_below = 0  # Every call with fewer tokens has already found a step.
        for candidate in self._candidates(arguments, platform):
            kernel, rule = candidate.kernel, candidate.rule
            if not candidate.forced and kernel._never_serves(arguments, platform):
                continue
            accepts, run = self._step(candidate, arguments, platform)
            if rule is not None:
                reached = rule.first <= served_below
                if reached and accepts is None and rule.last is not None:
                    served_below = rule.last + 1
                accepts = self._in_range(rule, arguments, accepts, check_first=not reached)
            steps.append((accepts, run))
            if accepts is None:
                break
        return tuple(steps)

    def explain(self, arguments: Arguments) -> Explanation:
        platform, used = _platform_of(arguments), self._forced_here()
        if used is None:
            candidates = list(self._candidates(arguments, platform))
        else:
            candidates = [_Candidate(self.find(used, "use()"), "use()", forced=True)]
        for candidate in candidates:  # A call would prepare the first of a profile's that applies.
            kernel, rule = candidate.kernel, candidate.rule
            if rule is None:
                break
            if self._covers(rule, arguments) and not kernel._never_serves(arguments, platform):
                if kernel.prepare is not None and kernel.rejects(arguments, platform):
                    self._definition.spec.schema.apply(kernel.prepare, arguments)
                if kernel.rejects(arguments, platform) is None:
                    break
        rejections = {name: k.rejects(arguments, platform) for name, k in self.kernels.items()}
        winner = next(
            candidate
            for candidate in candidates
            if (candidate.forced or rejections[candidate.kernel.name] is None)
            and (candidate.rule is None or self._covers(candidate.rule, arguments))
        )
        best = winner.kernel
        reasons = {}
        for name, kernel in self.kernels.items():
            if (rejection := rejections[name]) is not None:
                reasons[name] = rejection
            elif name == best.name:
                continue
            elif winner.forced or winner.rule:
                reasons[name] = f"could serve, but {best.name} was chosen"
            elif name == REFERENCE:
                reasons[name] = "serves only when no other kernel can"
            elif kernel.priority == best.priority:
                reasons[name] = "same priority, and later by name"
            else:
                reasons[name] = f"priority {kernel.priority:d} is below {best.priority:d}"
        selected = None if best.name in reasons else best.name
        return Explanation(self._definition.name, platform, selected, winner.decided_by, reasons)

    def _candidates(self, arguments: Arguments, platform: Platform) -> Iterator[_Candidate]:
        name, kernels = self._definition.name, self.kernels
        if (forced := _settings.forced_by_environment(name)) is not None:
            variable = _settings.KERNELS_VARIABLE
            yield _Candidate(self.find(forced, variable), variable, forced=True)
        profile = _settings.active_profile()
        if profile is not None and profile.suits(platform):
            for rule in profile.rules:
                mine = rule.op == name and profile.kernel_exists(rule, kernels)
                if mine and rule.matches(arguments):
                    decided_by = f"the profile {profile.path} ({rule})"
                    yield _Candidate(kernels[rule.kernel], decided_by, rule=rule)
        for kernel in kernels.values():
            yield _Candidate(kernel, "priority")

    def _step(
        self, candidate: _Candidate, arguments: Arguments, platform: Platform
    ) -> tuple[Function | None, Function]:
        definition, kernel = self._definition, candidate.kernel
        spec = definition.spec
        accepts = kernel.when
        if kernel._reads_shapes(arguments):
            named = ", ".join(f"{p.name!r}: {p.name}" for p in spec.schema.parameters)
            test = f"_op_wrong({{{named}}}) is None" + " and _op_when(...)" * (accepts is not None)
            accepts = self._predicate(test, wrong=kernel._wrong_format, when=accepts)
        if candidate.rule is not None and kernel.prepare is not None and accepts is not None:
            test = "_op_accepts(...) or (_op_prepare(...), _op_accepts(...))[1]"
            accepts = self._predicate(test, accepts=accepts, prepare=kernel.prepare)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(
                f"{definition.name}: {candidate.decided_by} forces the kernel {kernel.name!r}, "
                f"which cannot serve this call: "
                f"{kernel.rejects(spec.schema.bind(args, kwargs), platform)}"
            )

        if candidate.forced and kernel._never_serves(arguments, platform):
            return None, refuse
        if candidate.forced and accepts is not None:
            test = "_op_accepts(...) or _op_refuse(...)"
            accepts = self._predicate(test, accepts=accepts, refuse=refuse)

        def reference(*args: Any, **kwargs: Any) -> Any:
            # Plain torch code returns views freely, so its results get the thorough check.
            result, inputs = spec.function(*args, **kwargs), (*args, *kwargs.values())
            return settle(definition.name, spec.schema, spec.contiguous, result, inputs)

        return accepts, definition.watched(
            reference if kernel.name == REFERENCE else kernel.function
        )

    def _in_range(
        self, rule: Rule, arguments: Arguments, accepts: Function | None, *, check_first: bool
    ) -> Function | None:
        if rule.argument is None or not (check_first or rule.last is not None):
            return accepts
        # `matches` has shown that the argument is one of the op's parameters, and so safe to spell.
        leading = max(arguments[rule.argument].dim() - rule.row_dims, 0)
        name = rule.argument
        test = f"_op_size({name})" if leading == 1 else f"_op_prod({name}.shape[:{leading}])"
        test = f"{rule.first:d} <= {test}" if check_first else test
        test += "" if rule.last is None else f" <= {rule.last:d}"
        test += " and _op_accepts(...)" * (accepts is not None)
        predicate = self._predicate(test, size=_torch.leading_size, prod=math.prod, accepts=accepts)
        if test == f"_op_size({self._definition.spec.schema.tensors[0].name}) <= {rule.last}":
            vars(predicate)["_opstrata_at_most"] = rule.last  # The shortcut tests this inline.
        return predicate

    def _covers(self, rule: Rule, arguments: Arguments) -> bool:
        test = self._in_range(rule, arguments, None, check_first=True)
        return test is None or bool(self._definition.spec.schema.apply(test, arguments))

    def _predicate(self, expression: str, /, **names: Any) -> Function:
        definition = self._definition
        return _codegen.predicate(definition.name, definition.spec.schema, expression, names)

    def _forced_here(self) -> str | None:
        return getattr(self._thread, "forced", None)

    def _count_use(self, name: str, change: int) -> None:
        with _definition.lock:
            self._in_use = self._in_use + Counter({name: change})
            self._definition.forget_plans()


def _platform_of(arguments: Arguments) -> Platform:
    """A call with any tensor on an accelerator runs there."""
    devices = [tensor.device for tensor in tensors_in(arguments.values())]
    devices = devices or [value for value in arguments.values() if isinstance(value, torch.device)]
    return get_platform(next((device for device in devices if device.type != "cpu"), "cpu"))
