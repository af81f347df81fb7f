"""Write the function that repeats one recorded call of a launcher.

It is straight-line code, since loops over the arguments would add an eighth to an op's whole call.
For a launcher of two aligned tensors and a float, with one launch and one result, it is:

    def replay(args):
        argument0, argument1, argument2, = args
        if not fits(argument0, argument1) or argument2 != option2:
            return MISSED
        if (argument0.data_ptr() | argument1.data_ptr()) % 16:
            return MISSED
        if is_under_mode():
            new0 = allocate_publicly0()
            if (new0.data_ptr()) % 16:
                return MISSED
        else:
            new0 = allocate0()
        launch0(*constants0_0, argument0, argument1, new0, *constants0_2)
        return new0

The recorded values are in its closure, so calls that differ only in those share one compiled text.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opstrata.kernels._torch_private import (
    allocator,
    function_mode_check,
    layout_check,
    public_allocator,
)
from opstrata.kernels._triton_runtime import TritonRuntime

ALIGNMENT = 16  # Bytes. Triton builds another binary for a tensor that starts elsewhere.
MISSED = object()  # A replay gives this, and launches nothing, for a call unlike the record.

_REPLAY = """
def close_over({recorded}):
    def replay(args):
        {parameters}, = args
        if {differs}:
            return MISSED
        if {is_elsewhere}:
            return MISSED
        {steps}
    return replay
"""


class Launch(NamedTuple):
    """One launch: the kernel as it was written, its binary, the grid and the arguments."""

    kernel: Any
    binary: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


def write_replay(
    args: Sequence[Any],
    allocations: Sequence[Tensor],
    launches: Sequence[Launch],
    results: Tensor | tuple[Tensor, ...] | None,
    runtime: TritonRuntime,
) -> Callable[[Sequence[Any]], Any]:
    """A function that takes other `args`, and does with them what was done with these."""
    writer = _Writer(args, runtime)
    members = results if isinstance(results, tuple) else [results]
    new = {}
    for number, tensor in enumerate(allocations):
        # A workspace with no elements, which this call does not use, serves every replay.
        if not tensor.numel() and all(tensor is not member for member in members):
            writer.keep(number, tensor)
        else:
            new[number] = tensor
    steps = writer.allocations(new) if new else []
    steps += [writer.launch(number, launch) for number, launch in enumerate(launches)]
    steps.append(f"return {writer.results(results)}")
    differs, is_elsewhere = (
        writer.layout_or_option_differs(),
        writer.argument_is_elsewhere(launches),
    )
    source = _REPLAY.format(
        recorded=", ".join(writer.recorded),
        parameters=", ".join(writer.parameters),
        differs=differs,
        is_elsewhere=is_elsewhere,
        steps="\n        ".join(steps),
    )
    return _compiled(source)(**writer.recorded)


@functools.cache
def _compiled(source: str) -> Callable[..., Callable[..., Any]]:
    names: dict[str, Any] = {"MISSED": MISSED}
    exec(compile(source, "<opstrata replay>", "exec"), names)
    return names["close_over"]  # type: ignore[no-any-return]


class _Writer:
    """Writes the parts of one replay.

    Attributes:
        parameters: A name for each of the call's arguments.
        recorded: The value of each other name that the parts so far have used.
    """

    def __init__(self, args: Sequence[Any], runtime: TritonRuntime) -> None:
        self.parameters = [f"argument{position}" for position in range(len(args))]
        self.recorded: dict[str, Any] = {}
        self._args, self._runtime = args, runtime
        self._tensors = {
            name: value
            for name, value in zip(self.parameters, args, strict=True)
            if isinstance(value, Tensor)
        }
        self._name_by_id = {id(tensor): name for name, tensor in self._tensors.items()}

    def layout_or_option_differs(self) -> str:
        self.recorded["fits"] = layout_check([*self._tensors.values()])
        tests = [f"not fits({', '.join(self._tensors)})"]
        for position, (name, value) in enumerate(zip(self.parameters, self._args, strict=True)):
            if value is None:
                tests.append(f"{name} is not None")
            elif name not in self._tensors:
                tests.append(f"{name} != {self._record(f'option{position}', value)}")
        return " or ".join(tests)

    def argument_is_elsewhere(self, launches: Sequence[Launch]) -> str:
        tensors = self._tensors
        if self._runtime.has_small_storage is None:  # Then only alignment counts, and not for all.
            told = {id(each) for launch in launches for each in _specialized_on_alignment(launch)}
            tensors = {name: tensor for name, tensor in tensors.items() if id(tensor) in told}
        return self._placement_differs(tensors, "placement") if tensors else "False"

    def keep(self, number: int, tensor: Tensor) -> None:
        self._name_by_id[id(tensor)] = self._record(f"kept{number}", tensor)

    def allocations(self, tensors: dict[int, Tensor]) -> list[str]:
        """A torch function mode must see each one, and may then put the tensor anywhere."""
        self.recorded["is_under_mode"] = function_mode_check()
        new, publicly, directly = {}, [], []
        for number, tensor in tensors.items():
            name = self._name_by_id[id(tensor)] = f"new{number}"
            new[name] = tensor
            public = self._record(f"allocate_publicly{number}", public_allocator(tensor))
            direct = self._record(f"allocate{number}", allocator(tensor))
            publicly.append(f"    {name} = {public}()")
            directly.append(f"    {name} = {direct}()")
        return [
            "if is_under_mode():",
            *publicly,
            f"    if {self._placement_differs(new, 'new_placement')}:",
            "        return MISSED",
            "else:",
            *directly,
        ]

    def launch(self, number: int, launch: Launch) -> str:
        """Each run of arguments that are no tensors is the same in every replay."""
        leading = self._runtime.leading_arguments(launch.binary, launch.grid, launch.arguments)
        runs = itertools.groupby((*leading, *launch.arguments), lambda a: isinstance(a, Tensor))
        passed = []
        for position, (are_tensors, values) in enumerate(runs):
            if are_tensors:
                passed += [self._name_by_id[id(tensor)] for tensor in values]
            else:
                passed.append("*" + self._record(f"constants{number}_{position}", tuple(values)))
        return f"{self._record(f'launch{number}', launch.binary.run)}({', '.join(passed)})"

    def results(self, results: Tensor | tuple[Tensor, ...] | None) -> str:
        if results is None:
            return "None"
        if isinstance(results, tuple):
            return "".join(f"{self._name_by_id[id(tensor)]}, " for tensor in results)
        return self._name_by_id[id(results)]

    def _placement_differs(self, tensors: dict[str, Tensor], recorded_as: str) -> str:
        """As a rule Triton asks only whether each tensor is aligned, and each is."""
        placement_of = functools.partial(_placement, self._runtime)
        placement = placement_of(*tensors.values())
        if self._runtime.has_small_storage is None and all(placement):
            addresses = " | ".join(f"{name}.data_ptr()" for name in tensors)
            return f"({addresses}) % {ALIGNMENT}"
        self.recorded |= {"placement_of": placement_of, recorded_as: placement}
        return f"placement_of({', '.join(tensors)}) != {recorded_as}"

    def _record(self, name: str, value: object) -> str:
        self.recorded[name] = value
        return name


def _specialized_on_alignment(launch: Launch) -> Iterator[Any]:
    """The arguments for which Triton would build another binary if they started elsewhere."""
    for parameter, argument in zip(launch.kernel.params, launch.arguments, strict=True):
        if not parameter.do_not_specialize and not parameter.do_not_specialize_on_alignment:
            yield argument


def _placement(runtime: TritonRuntime, *tensors: Tensor) -> list[bool]:
    """What Triton asks about these tensors' memory."""
    facts = [tensor.data_ptr() % ALIGNMENT == 0 for tensor in tensors]
    if runtime.has_small_storage is not None:
        facts += map(runtime.has_small_storage, tensors)
    return facts
