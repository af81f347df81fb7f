"""Launch an op's Triton kernels for less than Triton's own route costs.

A launcher is an ordinary function that checks its arguments, allocates, and launches, all through a
`Gpu`. What it does depends only on its options and on its tensors' shapes, strides, dtypes, devices
and alignment. So the first call with those facts is recorded, and later ones replay it: they
allocate, and hand each compiled kernel's own launcher what Triton handed it then, with new tensors.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opstrata.kernels._torch_private import allocator, layout_check
from opstrata.kernels._triton_runtime import TritonRuntime, find_runtime
from opstrata.platforms import on_platform_change

_MOST_KEYS = 512  # For each op. A new token count makes a new one.
_MOST_FOR_A_KEY = 12
_ALIGNMENT = 16  # Bytes. Triton builds another binary for a tensor that starts elsewhere.


class _Launch(NamedTuple):
    """One launch: the kernel as it was written, its binary, the grid and the arguments."""

    kernel: Any
    binary: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


class Gpu:
    """What a launcher allocates and launches with. It keeps a list of both.

    Args:
        like: A tensor on the device to use.
    """

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.allocations: list[Tensor] = []
        self.launches: list[_Launch] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new contiguous tensor."""
        self.allocations.append(self._like.new_empty(shape, dtype=dtype))
        return self.allocations[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
        """As `kernel[grid](*args, **kwargs)`. A tensor must be an input, or come from `empty`."""
        with self._on_device():
            binary = kernel[grid](*args, **kwargs)
        by_keyword = [kwargs[name] for name in kernel.arg_names[len(args) :]]
        self.launches.append(_Launch(kernel, binary, grid, (*args, *by_keyword)))

    def compile(self, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        """Build a binary that another token count will need, so that no later call has to wait."""
        with self._on_device():
            kernel.run(*args, grid=(1,), warmup=True, **kwargs)

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current GPU, wherever its arguments are."""
        index = self._like.get_device()
        if index < 0 or index == torch.cuda.current_device():
            return contextlib.nullcontext()
        return torch.cuda.device(index)


class _Recording:
    """What one call allocated and launched.

    A replay lists the call's arguments, the `constants` and the new tensors, in that order. Each
    launch's arguments, and the results, are picked from that list by their positions.

    Attributes:
        pick_tensors: Picks a call's tensors from its arguments.
        fits: Whether those are laid out as the recorded call's were.
        pick_options: Picks the other arguments, among which an absent tensor is None.
        options: What those were.
        placement: What Triton asked about the tensors' memory.
        is_usual: Whether that was only that each is aligned, and each was.
        constants: Every argument of a launch that is the same in each replay.
        allocators: Each makes one of the new tensors.
        launches: Each binary's launcher, with a function that picks its arguments.
        binaries: Held because Triton unloads a binary that nothing refers to.
        pre_run_hooks: Each kernel's list of those, which only Triton's route would call.
        pick_results: Picks the results.
    """

    def __init__(self, args: Sequence[Any], gpu: Gpu, results: Any, runtime: TritonRuntime) -> None:
        is_tensor = [isinstance(each, Tensor) for each in args]
        self.pick_tensors = _picker([at for at in range(len(args)) if is_tensor[at]])
        self.pick_options = _picker([at for at in range(len(args)) if not is_tensor[at]])
        tensors = self.pick_tensors(args)
        is_really_there = tensors[0].is_cpu or runtime.has_real_driver
        self.fits, self.options = layout_check(tensors, is_really_there), self.pick_options(args)
        self.placement = _placement(tensors, runtime)
        self.is_usual = runtime.has_small_storage is None and all(self.placement)
        calls = [
            (*runtime.leading_arguments(each.binary, each.grid, each.arguments), *each.arguments)
            for each in gpu.launches
        ]
        members = results if isinstance(results, tuple) else [results]
        # A workspace with no elements, which this call does not use, serves every replay.
        unused = [t for t in gpu.allocations if not t.numel() and all(t is not m for m in members)]
        allocations = [t for t in gpu.allocations if all(t is not each for each in unused)]
        others = [value for call in calls for value in call if not isinstance(value, Tensor)]
        self.constants = [None, *unused, *others]
        values = [*args, *self.constants, *allocations]
        position_of = {id(value): position for position, value in enumerate(values)}
        self.allocators = [allocator(tensor, is_really_there) for tensor in allocations]
        self.launches = [
            (each.binary.run, _picker([position_of[id(value)] for value in call]))
            for each, call in zip(gpu.launches, calls, strict=True)
        ]
        self.binaries = [each.binary for each in gpu.launches]
        self.pre_run_hooks = [each.kernel.pre_run_hooks for each in gpu.launches]
        self.pick_results = itemgetter(*(position_of[id(member)] for member in members))


def _placement(tensors: Sequence[Tensor], runtime: TritonRuntime) -> list[bool]:
    facts = [tensor.data_ptr() % _ALIGNMENT == 0 for tensor in tensors]
    if runtime.has_small_storage is not None:
        facts += map(runtime.has_small_storage, tensors)
    return facts


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it gives a sequence however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Recordings:
    """One launcher's recordings.

    Attributes:
        runtime: The Triton that they were made with. None if calls cannot be replayed.
        by_key: By the first tensor's shape, the device and the stream, the latest first.
    """

    def __init__(self, launcher: Callable[..., Any]) -> None:
        self._launcher = launcher
        self.forget()
        on_platform_change(self.forget)

    def forget(self) -> None:
        self.runtime: TritonRuntime | None = None
        self.by_key: dict[Hashable, tuple[_Recording, ...]] = {}

    def run_and_record(self, args: Sequence[Any], key: Hashable | None) -> Any:
        """Take Triton's own route. `key` is None if the call could not be replayed anyway."""
        runtime, by_key, gpu = self.runtime, self.by_key, Gpu(args[0])
        results = self._launcher(gpu, *args)
        if runtime is None or not runtime.is_current():
            if gpu.launches:
                self.by_key, self.runtime = {}, find_runtime(gpu.launches[0].kernel)
        elif key is not None and _can_be_replayed(args, gpu, runtime):
            if len(by_key) >= _MOST_KEYS:
                by_key.clear()
            recording = _Recording(args, gpu, results, runtime)
            by_key[key] = (recording, *by_key.get(key, ()))[:_MOST_FOR_A_KEY]
        return results


def _can_be_replayed(args: Sequence[Any], gpu: Gpu, runtime: TritonRuntime) -> bool:
    tensors = [id(each) for each in args if isinstance(each, Tensor)]
    if len(set(tensors)) < len(tensors):  # There is no telling which went where.
        return False
    if any(launch.binary is None for launch in gpu.launches):  # A hook has stopped the build.
        return False
    is_aligned = all(tensor.data_ptr() % _ALIGNMENT == 0 for tensor in gpu.allocations)
    return is_aligned and args[0].get_device() in (-1, runtime.current_device())


def replayed(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """The launcher without its first parameter, a `Gpu`, and with its calls replayed.

    Its first other parameter must be a tensor.
    """
    signature = inspect.Signature(list(inspect.signature(launcher).parameters.values())[1:])
    count, recordings = len(signature.parameters), _Recordings(launcher)

    # One function with plain loops, since each frame costs a twentieth of what is left of a call.
    @functools.wraps(launcher)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != count:
            args = signature.bind(*args, **kwargs).args
        runtime = recordings.runtime
        if runtime is None or (place := runtime.device_and_stream()) is None:
            return recordings.run_and_record(args, None)
        key = args[0].shape, place
        for recording in recordings.by_key.get(key, ()):
            tensors = recording.pick_tensors(args)
            if not recording.fits(*tensors) or recording.pick_options(args) != recording.options:
                continue
            addresses = 0
            for tensor in tensors:
                addresses |= tensor.data_ptr()
            if recording.is_usual and addresses % _ALIGNMENT == 0:
                break
            if recording.placement == _placement(tensors, runtime):
                break
        else:
            return recordings.run_and_record(args, key)
        if any(recording.pre_run_hooks):
            return recordings.run_and_record(args, None)

        values = [*args, *recording.constants]
        for allocate in recording.allocators:
            values.append(allocate())
        for launch, pick_arguments in recording.launches:
            launch(*pick_arguments(values))
        return recording.pick_results(values)

    run.__signature__ = signature  # type: ignore[attr-defined]
    return run
