"""All that a replayed launch assumes about Triton's `JITFunction.run`, which it stands in for."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# The releases whose route the tests compare with a replay. Any other is never bypassed.
_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


class TritonRuntime:
    """Triton's driver and settings, as they were when a kernel was last launched its own way.

    Attributes:
        current_device: Gives the index of the GPU on which Triton launches.
        has_small_storage: On AMD, where a tensor under 2 GiB gets another binary, says if it is.
    """

    def __init__(self) -> None:
        from triton import knobs
        from triton.compiler import make_backend
        from triton.runtime import JITFunction, driver

        self._function, self._run = JITFunction, JITFunction.run
        self._drivers, self._driver = driver, driver.active
        self._runtime, self._compilation = knobs.runtime, knobs.compilation
        self._enter, self._exit = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
        self.current_device: Callable[[], int] = self._driver.get_current_device
        self._current_stream: Callable[[int], int] = self._driver.get_current_stream
        backend = make_backend(self._driver.get_current_target())
        self.has_small_storage: Callable[[Tensor], bool] | None
        self.has_small_storage = getattr(backend, "is_within_2gb", None)

    def is_current(self) -> bool:
        return self._drivers._active is self._driver and self._function.run is self._run

    def device_and_stream(self) -> tuple[int, int] | None:
        """Where a launch would go now, or None if Triton's route has more to do than launch."""
        settings, enter, leave = self._runtime, self._enter, self._exit
        if (
            self._drivers._active is not self._driver
            or self._function.run is not self._run
            or settings.launch_enter_hook is not enter
            or settings.launch_exit_hook is not leave
            or enter.calls
            or leave.calls
            or settings.debug
            or settings.add_stages_inspection_hook is not None
            or self._compilation.instrumentation_mode
        ):
            return None
        device = self.current_device()
        return device, self._current_stream(device)

    def leading_arguments(
        self, binary: Any, grid: tuple[int, ...], arguments: Sequence[Any]
    ) -> tuple[Any, ...]:
        """What Triton hands a binary's launcher ahead of the kernel's own arguments."""
        stream = self._current_stream(self.current_device())
        metadata = binary.launch_metadata(grid, stream, *arguments)
        where = *(*grid, 1, 1)[:3], stream
        return *where, binary.function, binary.packed_metadata, metadata, self._enter, self._exit


def find_runtime(kernel: Any) -> TritonRuntime | None:
    """None for a Triton that is not known, or whose route someone has replaced."""
    import triton

    if not triton.__version__.startswith(_KNOWN_RELEASES):
        return None
    function, settings = triton.runtime.JITFunction, triton.knobs.runtime
    if (
        type(kernel) is not function
        or function.run.__code__.co_filename != triton.runtime.jit.__file__
    ):
        return None
    hooks = settings.launch_enter_hook, settings.launch_exit_hook
    if not all(isinstance(hook, triton.knobs.HookChain) for hook in hooks):
        return None
    return TritonRuntime()
