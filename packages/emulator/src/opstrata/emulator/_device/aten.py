"""The dispatch modes, for what cannot be seen from the torch functions that Python calls.

Each is on only while it is needed, since a dispatch mode slows every op and changes how some run.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from opstrata.emulator._device import storages, torch_private
from opstrata.emulator._device.runtime import runtime
from opstrata.emulator._device.torch_private import DispatchMode, OpOverload

_COMPOSITE = "CompositeImplicitAutograd"
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def is_custom(func: Any) -> bool:
    """Whether this is an op that is not torch's own."""
    if not isinstance(func, OpOverload | torch_private.OpOverloadPacket):
        return False
    return not torch_private.name_of(func).startswith(("aten::", "prims::", "prim::", "profiler::"))


def has_other_modes() -> bool:
    """Whether a dispatch mode that is not the emulator's is on."""
    return any(not isinstance(mode, DispatchMode) for mode in torch_private.dispatch_modes())


class Watcher(DispatchMode):
    """Around one call on a GPU: notices where the host waits, and records into a capture."""

    def __init__(self, device: int) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if torch_private.has_kernel(func, _COMPOSITE):  # It gets here whole in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        return _run_on(self._device, func, args, kwargs)


def _run_on(device: int, func: Any, args: Any, kwargs: Any) -> Any:
    if _needs_values_on_host(func, args, kwargs):
        runtime().wait_for(device)
        return func(*args, **kwargs)
    if capture := runtime().capture_on(device):
        return capture.record(device, func, args, kwargs)
    return func(*args, **kwargs)


def _needs_values_on_host(func: Any, args: Any, kwargs: Any) -> bool:
    name = func.overloadpacket.__name__
    if name in _INDEXING:
        has_mask = any(each is not None and each.dtype == torch.bool for each in args[1])
        # Setting masked elements to one number from the host is done as masked_fill.
        fills = name != "index" and args[2].numel() == 1 and storages.device_of(args[2]) is None
        return has_mask and not fills
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "_local_scalar_dense":
        return storages.device_of(args[0]) is not None
    return (
        torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    )


class _Depth(threading.local):
    in_function = False


_depth = _Depth()


@contextmanager
def in_function(is_inside: bool) -> Iterator[None]:
    """Say whether the ops that follow belong to a call that the function mode has seen."""
    before, _depth.in_function = _depth.in_function, is_inside
    try:
        yield
    finally:
        _depth.in_function = before


class Backward(DispatchMode):
    """Around a backward pass: places what autograd computes in C++ where its inputs are.

    A tensor that it makes from nothing goes where the latest op ran, or at first on `device`.
    """

    passes_running = 0

    def __init__(self, device: int | None, call_custom: Any) -> None:
        super().__init__()
        self._device, self._call_custom = device, call_custom

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _depth.in_function or not isinstance(func, OpOverload):
            with torch_private.without_function_modes():
                return func(*args, **kwargs)
        if is_custom(func):
            with torch_private.with_function_modes():
                return self._call_custom(func, args, kwargs)
        with torch_private.without_function_modes():
            inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            devices = [each for each in map(storages.device_of, inputs) if each is not None]
            if inputs:
                self._device = next(iter(devices), None)
            if self._device is None:
                return func(*args, **kwargs)
            results = _run_on(self._device, func, args, kwargs)
            place_results(results, self._device, inputs)
            return results


def place_results(results: Any, device: int | None, inputs: list[Tensor]) -> None:
    """Put the new tensors among the results on the device. Views and `out=` stay where they are."""
    if isinstance(results, list | tuple):
        for result in results:
            place_results(result, device, inputs)
    elif isinstance(results, Tensor):
        place_results(torch_private.inner_tensors(results), device, inputs)
        storage = storages.storage_of(results)
        if storage is None or storages.is_reachable_from_gpu(storage):
            return
        if all(storages.storage_of(tensor) is not storage for tensor in inputs):
            storages.place(storage, device)


class KernelChoice(DispatchMode):
    """Around one call of a custom op: runs its kernel for `key`, whatever the tensors' keys.

    The kernel runs inside `context()`.
    """

    def __init__(self, overload: Any, key: str, context: Callable[[], Any] = nullcontext) -> None:
        super().__init__()
        self._overload, self._key, self._context = overload, key, context

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self._overload or torch_private.is_faking():
            with torch_private.without_function_modes():
                return func(*args, **kwargs)
        with torch_private.with_function_modes(), in_function(False), self._context():
            return torch_private.call_kernel(func, self._key, args, kwargs)
