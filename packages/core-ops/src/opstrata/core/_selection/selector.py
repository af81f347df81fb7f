"""Choose a kernel for a call, and say why.

`plan` and `explain` walk the same candidates with the same tests. `plan` settles whatever dtypes
and devices decide, once, and leaves the rest as predicates for each call.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.core._calling.routes import Plan, Step
from opstrata.core._registry.definition import Definition
from opstrata.core._registry.origin import Origin, Repeat, origin_of, repeat_of
from opstrata.core._schema.results import settle, tensors_in
from opstrata.core._schema.schema import Function
from opstrata.core._selection import overrides
from opstrata.core._selection.kernel import REFERENCE, Kernel
from opstrata.core._selection.plugins import load_plugins
from opstrata.core._selection.preparing import Preparations
from opstrata.core._selection.profile import Rule
from opstrata.core._torch.dispatch import leading_size
from opstrata.platforms import Platform, get_platform
from opstrata.platforms.internal import did_you_mean

Arguments = Mapping[str, Any]


@dataclass(frozen=True)
class Explanation:
    """Which kernel a call would run, and why. `str()` gives it as `opstrata explain` does.

    Attributes:
        op: The op's name.
        platform: That of the call's tensors.
        selected: The kernel's name. None if a forced kernel cannot serve, so that the call raises.
        decided_by: What chose it, such as "priority" or "use()".
        reasons: Why each other kernel lost, by its name.
    """

    op: str
    platform: Platform
    selected: str | None
    decided_by: str
    reasons: Mapping[str, str]

    def __str__(self) -> str:
        winner = self.selected or "no kernel"
        width = max(map(len, self.reasons), default=0)
        lines = [f"{self.op} on {self.platform.name}: {winner}, by {self.decided_by}"]
        lines += [f"  {name:<{width}}  {reason}" for name, reason in self.reasons.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class _KernelToTry:
    """A kernel that a call may run. A forced one raises if it cannot; a profile's has a `rule`."""

    kernel: Kernel
    decided_by: str
    forced: bool = False
    rule: Rule | None = None


class Selector(Mapping[str, Kernel]):
    """One op's kernels by name, from the highest priority to the reference. It chooses one."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._registered: dict[str, Kernel] = {}
        self._origins: dict[str, Origin] = {}
        self._preparations = Preparations()

    def __getitem__(self, name: str) -> Kernel:
        return self._ranked()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranked())

    def __len__(self) -> int:
        return len(self._ranked())

    def __repr__(self) -> str:
        return repr(self._ranked())

    def _ranked(self) -> dict[str, Kernel]:
        load_plugins()
        ranked = sorted(self._registered.values(), key=lambda each: (-each.priority, each.name))
        reference = Kernel(REFERENCE, self._definition.spec.function, priority=0)
        return {kernel.name: kernel for kernel in (*ranked, reference)}

    def add(self, kernel: Kernel, what: str) -> None:
        """Raises ValueError if another function has its name. `what` names it in that error."""
        origin = origin_of(kernel.function)
        if kernel.name in self._registered:
            if repeat_of(what, self._origins[kernel.name], origin) == Repeat.OTHER_IMPORT_PATH:
                return
        self._origins[kernel.name] = origin
        self._registered = {**self._registered, kernel.name: kernel}
        self._definition.forget_plans()

    def drop(self, is_stale: Callable[[Kernel], bool]) -> None:
        self._registered = {n: each for n, each in self._registered.items() if not is_stale(each)}
        self._definition.forget_plans()

    def find(self, name: str, asked_by: str) -> Kernel:
        kernels = self._ranked()
        if name not in kernels:
            raise ValueError(
                f"{asked_by} names the kernel {name!r}, but {self._definition.name} has only "
                f"{', '.join(kernels)}.{did_you_mean(str(name), kernels)}"
            )
        return kernels[name]

    def plan(self, arguments: Arguments, used: str | None) -> Plan:
        """For all calls with these dtypes, devices and ranks, where `use()` forces `used`."""
        platform = _platform_of(arguments)
        steps: list[Step] = []
        for candidate in self._candidates(arguments, platform, used):
            if candidate.kernel._never_serves(arguments, platform) is None:
                accepts = self._test(candidate, arguments)
                steps.append((accepts, self._runner(candidate.kernel)))
                if accepts is None:  # It serves every call, so no later step would be reached.
                    break
            if candidate.forced:
                steps.append((None, self._refusal(candidate, platform)))
                break
        return steps

    def explain(self, arguments: Arguments) -> Explanation:
        platform = _platform_of(arguments)
        used = self._definition.caller.use_blocks.current().kernel
        for winner in self._candidates(arguments, platform, used):
            if winner.forced:
                break
            if winner.kernel._never_serves(arguments, platform) is None:
                accepts = self._test(winner, arguments)
                if accepts is None or self._definition.spec.schema.apply(accepts, arguments):
                    break
        reasons = {}
        for name, kernel in self._ranked().items():
            if (rejection := kernel.rejects(arguments, platform)) is not None:
                reasons[name] = rejection
            elif name != winner.kernel.name:
                reasons[name] = _why_it_lost(kernel, winner)
        selected = None if winner.kernel.name in reasons else winner.kernel.name
        return Explanation(self._definition.name, platform, selected, winner.decided_by, reasons)

    def _candidates(
        self, arguments: Arguments, platform: Platform, used: str | None
    ) -> Iterator[_KernelToTry]:
        """In the order in which they are tried."""
        name, kernels = self._definition.name, self._ranked()
        if used is not None:
            yield _KernelToTry(self.find(used, "use()"), "use()", forced=True)
        if (forced := overrides.forced_by_environment(name)) is not None:
            variable = overrides.KERNELS_VARIABLE
            yield _KernelToTry(self.find(forced, variable), variable, forced=True)
        profile = overrides.active_profile()
        if profile is not None and profile.suits(platform):
            for rule in profile.rules:
                is_mine = rule.op == name and profile.kernel_exists(rule, kernels)
                if is_mine and rule.matches(arguments):
                    decided_by = f"the profile {profile.path} ({rule})"
                    yield _KernelToTry(kernels[rule.kernel], decided_by, rule=rule)
        for kernel in kernels.values():
            yield _KernelToTry(kernel, "priority")

    def _test(self, candidate: _KernelToTry, arguments: Arguments) -> Function | None:
        """What is left to ask of each call, once its dtypes and devices suit the kernel."""
        kernel, schema = candidate.kernel, self._definition.spec.schema
        accepts = kernel.when
        if kernel._reads_shapes(arguments):

            def accepts(*args: Any, **kwargs: Any) -> object:
                if kernel._wrong_format(schema.bind(args, kwargs)) is not None:
                    return False
                return kernel.when is None or kernel.when(*args, **kwargs)

        if candidate.rule is None:
            return accepts
        if kernel.prepare is not None and accepts is not None:
            accepts = self._preparations.preparing(kernel, accepts)
        return _in_range(candidate.rule, arguments, accepts)

    def _runner(self, kernel: Kernel) -> Function:
        definition = self._definition
        if kernel.name != REFERENCE:
            return definition.watched(kernel.function)
        spec = definition.spec

        def reference(*args: Any, **kwargs: Any) -> Any:
            # Plain torch code returns views freely, which no watcher should hold against it.
            result, inputs = spec.function(*args, **kwargs), (*args, *kwargs.values())
            return settle(definition.name, spec, result, inputs)

        return definition.watched(reference)

    def _refusal(self, candidate: _KernelToTry, platform: Platform) -> Function:
        definition, kernel = self._definition, candidate.kernel

        def refuse(*args: Any, **kwargs: Any) -> None:
            reason = kernel.rejects(definition.spec.schema.bind(args, kwargs), platform)
            raise RuntimeError(
                f"{definition.name}: {candidate.decided_by} forces the kernel {kernel.name!r}, "
                f"which cannot serve this call: {reason}"
            )

        return refuse


def _in_range(rule: Rule, arguments: Arguments, accepts: Function | None) -> Function | None:
    """`accepts`, for the rule's token counts."""
    name, first, last = rule.argument, rule.first, math.inf if rule.last is None else rule.last
    if name is None or (first, last) == (0, math.inf):
        return accepts
    position = list(arguments).index(name)
    leading = max(arguments[name].dim() - rule.row_dims, 0)

    def in_range(*args: Any, **kwargs: Any) -> object:
        counted = args[position] if position < len(args) else kwargs[name]
        tokens = leading_size(counted) if leading == 1 else math.prod(counted.shape[:leading])
        return first <= tokens <= last and (accepts is None or accepts(*args, **kwargs))

    return in_range


def _why_it_lost(kernel: Kernel, winner: _KernelToTry) -> str:
    """For a kernel that could have served."""
    best = winner.kernel
    if winner.forced or winner.rule:
        return f"could serve, but {best.name} was chosen"
    if kernel.name == REFERENCE:
        return "serves only when no other kernel can"
    if kernel.priority == best.priority:
        return "same priority, and later by name"
    return f"priority {kernel.priority:d} is below {best.priority:d}"


def _platform_of(arguments: Arguments) -> Platform:
    """A call with any tensor on an accelerator runs there."""
    devices = [tensor.device for tensor in tensors_in(arguments.values())]
    devices = devices or [value for value in arguments.values() if isinstance(value, torch.device)]
    return get_platform(next((device for device in devices if device.type != "cpu"), "cpu"))
