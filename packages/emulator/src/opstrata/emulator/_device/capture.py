"""Record GPU work without running it, as a CUDA graph does.

A graph holds addresses and numbers, not tensors. So a replay sees what is at those addresses now,
keeps the Python scalars that it was captured with, and does not keep its inputs alive.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata.emulator._base.findings import Hazard, Kind
from opstrata.emulator._device import generators, storages, torch_private
from opstrata.emulator._device.runtime import cuda_error
from opstrata.emulator._runtime.session import current_session

_ALLOCATING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# These change only a tensor's shape or storage, on the host.
_RESHAPING = ("resize_", "resize_as_", "set_", "_unsafe_view", "record_stream")


@dataclass(frozen=True)
class _Step:
    name: str
    run: Callable[[], None]
    inputs: Mapping[str | None, "weakref.ref[UntypedStorage]"]


@dataclass(frozen=True)
class _Address:
    """Where a tensor lay when it was captured."""

    storage: "weakref.ref[UntypedStorage]"
    dtype: torch.dtype
    layout: tuple[Any, ...]  # Its offset, shape and strides.

    def tensor(self) -> Tensor:
        storage = self.storage()
        assert storage is not None
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.layout)


class Capture:
    """The steps of one graph, from `capture_begin` on."""

    def __init__(self) -> None:
        self.is_invalidated = False
        self._steps: list[_Step] = []
        self._pool: list[UntypedStorage] = []

    def invalidated(self) -> RuntimeError:
        """Spoil the capture, and give the error of the call that did so."""
        self.is_invalidated = True
        return cuda_error("operation not permitted when stream is capturing")

    def add(
        self, name: str, run: Callable[[], None], used: Mapping[str | None, UntypedStorage]
    ) -> None:
        """`used` is the memory that `run` touches, by the name to give it if it has been freed."""
        if self.is_invalidated:
            raise cuda_error("operation failed due to a previous error during capture")
        self._pool += [storage for storage in used.values() if storages.is_pooled(storage)]
        self._steps.append(_Step(name, run, {key: weakref.ref(each) for key, each in used.items()}))

    def replay(self) -> None:
        for step in self._steps:
            held = {name: reference() for name, reference in step.inputs.items()}
            for name, storage in held.items():
                if storage is None:
                    raise _stale(step.name, name)
            step.run()

    def record(self, device: int, func: Any, args: Any, kwargs: Any) -> Any:
        """Capture an aten op. Its results are allocated now, and hold nothing until a replay."""
        name = func.overloadpacket.__name__
        if func.is_view or name in _RESHAPING or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        results = func(*args, **kwargs) if name in _ALLOCATING else _unwritten(func, args, kwargs)
        given = {id(storages.storage_of(each)) for each in _tensors((args, kwargs))}
        for result in _tensors(results):
            storage = storages.storage_of(result)
            if storage is not None and id(storage) not in given:
                storages.place(storage, device, is_pooled=True)
                storages.poison(storage)
        if name not in _ALLOCATING:
            self._add_op(device, func, (args, kwargs), results)
        return results

    def _add_op(self, device: int, func: Any, arguments: Any, results: Any) -> None:
        used: dict[str | None, UntypedStorage] = {}

        def frozen(tensor: Tensor) -> _Address | Tensor:
            storage = storages.storage_of(tensor)
            if storage is None or not storages.is_reachable_from_gpu(storage):
                return tensor.detach().clone()  # A number from the host, which is baked in.
            used[f"tensor {len(used) + 1}"] = storage
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return _Address(weakref.ref(storage), tensor.dtype, layout)

        captured = tree_map_only(Tensor, frozen, (arguments, _tensors(results)))
        is_random = torch.Tag.nondeterministic_seeded in func.tags

        def run() -> None:
            with torch_private.unobserved(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                (args, kwargs), targets = tree_map_only(_Address, _Address.tensor, captured)
                if is_random:
                    with generators.drawing_on(device):
                        values = func(*args, **kwargs)
                else:
                    values = func(*args, **kwargs)
                for target, value in zip(targets, _tensors(values), strict=True):
                    if value.untyped_storage() is not target.untyped_storage():
                        target.copy_(value)

        self.add(str(func), run, used)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _unwritten(func: Any, args: Any, kwargs: Any) -> Any:
    """What the op returns, with its arguments left as they are and new tensors left empty."""
    originals: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor, device: str) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if device == "cpu":
            twin = tensor.clone()
        originals[id(twin)] = tensor
        return twin

    def run_on(device: str) -> Any:
        twins = tree_map_only(Tensor, lambda tensor: stand_in(tensor, device), (args, kwargs))
        twins[1].update({"device": torch.device(device)} if "device" in kwargs else {})
        twins[1].update({"generator": None} if "generator" in kwargs and device == "meta" else {})
        return tree_map_only(Tensor, real, func(*twins[0], **twins[1]))

    def real(result: Tensor) -> Tensor:
        original = originals.get(id(result))
        if original is None:
            return torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device="cpu"
            )
        return original if original.shape == result.shape else original.resize_(result.shape)

    try:
        return run_on("meta")
    except NotImplementedError:  # It has no meta kernel, so only running it shows its shapes.
        originals.clear()
        return run_on("cpu")


def _stale(step: str, tensor: str | None) -> Exception:
    message = (
        f"the graph was captured with the address of {tensor}, which has been freed since; keep "
        "the tensor, and copy new values into it"
    )
    session = current_session()
    assert session is not None
    return session.fault(Hazard(Kind.STALE_POINTER, message, step, tensor=tensor))
