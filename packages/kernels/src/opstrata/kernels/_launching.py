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
from typing import Any

import torch
from torch import Tensor

from opstrata.kernels._launch_settings import on_settings_change
from opstrata.kernels._replay import ALIGNMENT, MISSED, Launch, write_replay
from opstrata.kernels._triton_runtime import TritonRuntime, find_runtime

_MOST_KEYS = 512  # For each op. A new token count makes a new one.
_MOST_FOR_A_KEY = 12


class Gpu:
    """What a launcher allocates and launches with. It keeps a list of both.

    Args:
        like: A tensor on the device to use.
    """

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self.allocations: list[Tensor] = []
        self.launches: list[Launch] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new contiguous tensor."""
        self.allocations.append(self._like.new_empty(shape, dtype=dtype))
        return self.allocations[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
        """As `kernel[grid](*args, **kwargs)`. A tensor must be an input, or come from `empty`."""
        with self._on_device():
            binary = kernel[grid](*args, **kwargs)
        by_keyword = [kwargs[name] for name in kernel.arg_names[len(args) :]]
        self.launches.append(Launch(kernel, binary, grid, (*args, *by_keyword)))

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

    Attributes:
        replay: Does the same for other arguments, or gives `MISSED` if they are not alike.
        binaries: Held because Triton unloads a binary that nothing refers to.
        pre_run_hooks: Each kernel's list of those, which only Triton's route would call.
    """

    def __init__(self, args: Sequence[Any], gpu: Gpu, results: Any, runtime: TritonRuntime) -> None:
        self.replay = write_replay(args, gpu.allocations, gpu.launches, results, runtime)
        self.binaries = [each.binary for each in gpu.launches]
        self.pre_run_hooks = [each.kernel.pre_run_hooks for each in gpu.launches]


class _Recordings:
    """One launcher's recordings.

    Attributes:
        runtime: The Triton that they were made with. None if calls cannot be replayed.
        by_key: By the first tensor's count of elements, the device and the stream, latest first.
    """

    def __init__(self, launcher: Callable[..., Any]) -> None:
        self._launcher = launcher
        self.forget()
        on_settings_change(self.forget)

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
    is_aligned = all(tensor.data_ptr() % ALIGNMENT == 0 for tensor in gpu.allocations)
    return is_aligned and args[0].get_device() in (-1, runtime.current_device())


def replayed(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """The launcher without its first parameter, a `Gpu`, and with its calls replayed.

    Its first other parameter must be a tensor.
    """
    signature = inspect.Signature(list(inspect.signature(launcher).parameters.values())[1:])
    count, recordings = len(signature.parameters), _Recordings(launcher)

    @functools.wraps(launcher)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != count:
            args = signature.bind(*args, **kwargs).args
        runtime = recordings.runtime
        if runtime is None or (place := runtime.device_and_stream()) is None:
            return recordings.run_and_record(args, None)
        key = args[0].numel(), place  # A shape takes longer to fetch and to hash.
        for recording in recordings.by_key.get(key, ()):
            if any(recording.pre_run_hooks):
                return recordings.run_and_record(args, None)
            results = recording.replay(args)
            if results is not MISSED:
                return results
        return recordings.run_and_record(args, key)

    run.__signature__ = signature  # type: ignore[attr-defined]
    return run
