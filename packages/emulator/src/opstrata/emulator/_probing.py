"""The emulator as opstrata's own tools use it: on CPU tensors, with bounds that they declare."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from opstrata.emulator._device import storages, torch_private
from opstrata.emulator._device.runtime import Runtime
from opstrata.emulator._engine.address_space import Extent, View
from opstrata.emulator._installation import running, turn
from opstrata.emulator._session import EmulatedGpu, Probe, Session, activated, current_session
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
    holds the other fields of a `Probe`. A fault that the launcher swallows is raised at the end.
    """
    options = Probe(_declared(arguments or {}, writable), **{"config": 0, **probe})
    with turn, ExitStack() as stack:
        if platform is None:
            session = Session(EmulatedGpu(NAMED["h100"]), None, probe=options)
        else:
            gpu = stack.enter_context(use_platform(platform))
            session = Session(EmulatedGpu(gpu), Runtime(gpu, backing="cpu"), probe=options)
        yield stack.enter_context(running(session))
    if session.gpu.faults:
        raise session.gpu.faults[0]


@contextmanager
def reporting(**probe: Any) -> Iterator[Session | None]:
    """On an emulated GPU, keep what this block finds from the enclosing one: the caller reports it.

    A fault that is swallowed is raised at the end. With no emulated GPU this does nothing.
    """
    outer = current_session()
    if outer is None:
        yield None
        return
    session = Session(
        EmulatedGpu(outer.gpu.platform),
        outer.runtime,
        outer.is_strict,
        outer.compiles,
        Probe(**probe),
    )
    try:
        with activated(session):
            yield session
    finally:
        outer.gpu.launches += session.gpu.launches
    if session.gpu.faults:
        raise session.gpu.faults[0]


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
