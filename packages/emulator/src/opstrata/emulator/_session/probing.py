"""The emulator as opstrata's own tools use it: on CPU tensors, with bounds that they declare."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opstrata.emulator._device import storages, torch_private
from opstrata.emulator._device.placement import tensors_in
from opstrata.emulator._device.runtime import Runtime, runtime
from opstrata.emulator._engine.address_space import Extent, View
from opstrata.emulator._runtime.session import (
    EmulatedGpu,
    OverBudget,
    Probe,
    Session,
    activated,
    current_session,
)
from opstrata.emulator._session.installation import running, turn
from opstrata.platforms import Platform, use_platform
from opstrata.platforms._gpus import NAMED


@contextmanager
def probing(
    arguments: Mapping[str, Any] | None = None,
    *,
    writable: Collection[str] | None = None,
    platform: Platform | str | None = "h100",
    **probe: Any,
) -> Iterator[Session]:
    """Within the block, Triton kernels run on the emulator and every CPU tensor seems a GPU's.

    The tensors in `arguments` may be touched only at their own elements, through whatever view the
    launcher makes of them, and written only if `writable` names them or is None. With no
    `platform` the launcher sees the CPU as it is, and its kernels are built for an H100. `probe`
    holds the other fields of a `Probe`. What the launcher swallows is raised at the end.
    """
    options = Probe(_declared(arguments or {}, writable), **{"config": 0, **probe})
    with turn, ExitStack() as stack:
        if platform is None:
            session = Session(EmulatedGpu(NAMED["h100"]), None, probe=options)
        else:
            gpu = stack.enter_context(use_platform(platform))
            session = Session(EmulatedGpu(gpu), Runtime(gpu, backing="cpu"), probe=options)
        with running(session), _raising_swallowed(session):
            yield session


@contextmanager
def reporting(
    arguments: Mapping[str, Any] | None = None,
    *,
    writable: Collection[str] | None = None,
    **probe: Any,
) -> Iterator[Session | None]:
    """On an emulated GPU, keep what this block finds from the enclosing one: the caller reports it.

    The parameters are those of `probing`, except that with no `arguments` each pointer is held to
    its own tensor. With no emulated GPU this does nothing.
    """
    outer = current_session()
    if outer is None:
        yield None
        return
    bounds = None if arguments is None else _declared(arguments, writable)
    session = Session(
        EmulatedGpu(outer.gpu.platform),
        outer.runtime,
        outer.is_strict,
        outer.compiles,
        Probe(bounds, **probe),
    )
    try:
        with activated(session), _raising_swallowed(session):
            yield session
    finally:
        for launch in session.gpu.launches:
            outer.record_launch(launch)


@contextmanager
def on_second_gpu(platform: Platform, **probe: Any) -> Iterator[Session]:
    """Within the block there are two GPUs, which are told apart, and the first is the current one.

    Each tensor that was made before the block counts as being on the second.
    """
    session = Session(EmulatedGpu(platform), Runtime(platform, 2), probe=Probe(**probe))
    with turn, running(session), _raising_swallowed(session), _Adopting(device=1):
        yield session


def lend_to_gpu(tensor: Tensor, device: torch.device) -> Tensor:
    """This very tensor, which from now on is on that emulated GPU. No page of it is touched."""
    storages.place(tensor.untyped_storage(), runtime().index_of(device))
    return tensor


class _Adopting(TorchFunctionMode):
    """Puts each tensor on a GPU as it is first used, unless a call in the block has made it."""

    def __init__(self, device: int) -> None:
        super().__init__()
        self._device = device
        self._known: dict[int, torch.UntypedStorage] = {}
        self._moved: list[tuple[torch.UntypedStorage, int | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in self._meet([args, kwargs]):
            self._moved.append((storage, storages.device_of_storage(storage)))
            storages.unplace(storage)
            storages.place(storage, self._device)
        result = func(*args, **(kwargs or {}))
        self._meet([result])
        return result

    def _meet(self, values: list[Any]) -> list[torch.UntypedStorage]:
        """The storages among these that have not been seen before."""
        new = []
        for storage in map(storages.storage_of, tensors_in(values)):
            if storage is not None and id(storage) not in self._known:
                self._known[id(storage)] = storage
                new.append(storage)
        return new

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for storage in self._known.values():
            storages.unplace(storage)
        for storage, device in self._moved:
            if device is not None:
                storages.place(storage, device)


@contextmanager
def _raising_swallowed(session: Session) -> Iterator[None]:
    """The first fault, or else the first thing that was unsupported, whatever the program made of
    it: it may have gone on without it, or have raised an error of its own."""
    try:
        yield
    except (Exception, OverBudget):
        if not session.gpu.faults and not session.unsupported:
            raise
    if session.gpu.faults:
        raise session.gpu.faults[0]
    if session.unsupported:
        raise session.unsupported[0]


def _declared(
    arguments: Mapping[str, Any], writable: Collection[str] | None
) -> dict[int, list[View]]:
    """The arguments' tensors by the address of their storage, the writable ones first."""
    declared = defaultdict(list)
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list | tuple) else (value,):
            if not isinstance(tensor, Tensor) or (storage := storages.storage_of(tensor)) is None:
                continue
            allocation = storages.allocation_of(storage)
            is_writable = writable is None or name in writable
            with torch_private.without_function_modes():
                layout = tensor.element_size(), tuple(tensor.shape), tensor.stride()
                address = allocation.address + int(tensor.storage_offset()) * tensor.element_size()
            extent = Extent(address, *layout, is_writable)
            declared[allocation.address].append(View(name, allocation, extent, (extent,)))
    for views in declared.values():
        views.sort(key=lambda view: not view.tensor.is_writable)
    return dict(declared)
