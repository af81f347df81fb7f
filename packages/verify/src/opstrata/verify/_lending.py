"""Let code on the emulated GPU use the tensors that it holds on the CPU, such as a layer's weights.

On a machine with no GPU those could not have been made anywhere else.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.harness.nesting import Arguments, map_tensors, tensors_in, tensors_of
from opstrata.platforms import Platform, use_platform
from opstrata.verify import _emulator, _torch
from opstrata.verify._emulator import reporting

_FOR_THE_HOST = (Tensor.numpy, Tensor.__array__, Tensor.untyped_storage, Tensor.data_ptr)
_WHERE_IT_IS = [getattr(Tensor, name).__get__ for name in ("device", "is_cpu", "is_cuda")]

# A launcher may keep such a storage for its later calls, in which it is still the host's.
_made_on_host: WeakSet[torch.UntypedStorage] = WeakSet()


@contextmanager
def lent_to(
    platform: Platform | str, values: Arguments, **probe: Any
) -> Iterator[tuple[dict[str, Any], _emulator.Session]]:
    """Within the block there is this GPU, and an autotuner takes its first config.

    Gives the arguments as the GPU's, in the same memory with no page touched, and the emulator's
    record of the block. `probe` holds the emulator's other settings.
    """
    with _emulator.emulating(platform), use_platform(platform):
        moved = map_tensors(lambda _, tensor: _emulator.view_on_gpu(tensor, 0), values)
        arguments, lending = on_device(moved, _emulator.GPU), Lending()
        watching = reporting(tensors_of(arguments), config=0, reaches_host=lending.is_lent, **probe)
        with watching as session, lending:
            assert session is not None
            yield arguments, session


def on_device(arguments: Arguments, device: torch.device) -> dict[str, Any]:
    """Each argument that names a device names this one."""
    return {
        name: device if isinstance(value, torch.device) else value
        for name, value in arguments.items()
    }


class Lending(TorchFunctionMode):
    """Within the block, a CPU tensor from before it is on this GPU.

    One that is made on the CPU inside this block or an earlier one stays there, as it would beside
    a real GPU.

    Attributes:
        was_asked_for_device: Whether the code in the block has asked where a tensor is.
    """

    def __init__(self, device: int = 0) -> None:
        super().__init__()
        self.was_asked_for_device = False
        self._device = device
        self._left: set[torch.UntypedStorage] = set()

    def leave_on_host(self, tensors: Iterable[Tensor]) -> None:
        self._left.update(_host_storages(tensors))

    def is_lent(self, storage: torch.UntypedStorage) -> bool:
        return storage not in self._left and storage not in _made_on_host

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.was_asked_for_device |= func in _WHERE_IT_IS
        if func in _FOR_THE_HOST:
            return func(*args, **kwargs)
        if any(map(self._is_from_before, tensors_in([args, kwargs]))):
            args, kwargs = _torch.tree_map_only(Tensor, self._on_gpu, (args, kwargs))
        result = func(*args, **kwargs)
        _made_on_host.update(_host_storages(tensors_in([result])))
        return result

    def _is_from_before(self, tensor: Tensor) -> bool:
        return _is_plain_on_host(tensor) and self.is_lent(tensor.untyped_storage())

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        if not self._is_from_before(tensor):
            return tensor
        return _emulator.view_on_gpu(tensor, self._device)


def _host_storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if _is_plain_on_host(tensor)]


def _is_plain_on_host(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and _torch.has_storage(tensor)
