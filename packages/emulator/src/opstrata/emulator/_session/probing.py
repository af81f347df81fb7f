"""The emulator as opstrata's own tools use it: with bounds that they declare, and in private."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from opstrata.emulator._engine.address_space import Extent, View
from opstrata.emulator._runtime.runtime import Runtime
from opstrata.emulator._runtime.session import (
    EmulatedGpu,
    OverBudget,
    Probe,
    Session,
    activated,
    current_session,
)
from opstrata.emulator._session.installation import running, turn
from opstrata.emulator._torch.runtime import NativeRuntime, runtime
from opstrata.emulator._triton.arguments import allocation_of
from opstrata.platforms import Platform
from opstrata.platforms.internal import NAMED


@contextmanager
def emulating(platform: Platform | str, devices: int = 1) -> Iterator[None]:
    """Within the block there is this GPU. An enclosing block hears nothing of what runs on it."""
    gpu = NAMED[platform] if isinstance(platform, str) else platform
    with turn, running(Session(EmulatedGpu(gpu), NativeRuntime(gpu, devices))):
        yield


@contextmanager
def emulating_unless_up(platform: Platform) -> Iterator[None]:
    """As `emulating`, but nothing starts if an enclosing block of that kind has this GPU."""
    with turn:  # Before looking, or the block that is found may be another thread's.
        outer = current_session()
        is_ours = outer is not None and outer.is_private and outer.runtime is not None
        with nullcontext() if is_ours and runtime().platform == platform else emulating(platform):
            yield


@contextmanager
def on_host(
    arguments: Mapping[str, Any] | None = None,
    *,
    writable: Collection[str] | None = None,
    **probe: Any,
) -> Iterator[Session]:
    """Within the block, Triton kernels are built for an H100 and run on the CPU's tensors.

    It is for a launcher that is given CPU tensors and sees no GPU. The parameters are those of
    `reporting`.
    """
    bounds = _declared(None, arguments or {}, writable)
    options = Probe(bounds, reaches_host=lambda storage: True, **probe)
    session = Session(EmulatedGpu(NAMED["h100"]), None, probe=options)
    with turn, running(session), _raising_swallowed(session):
        yield session


@contextmanager
def reporting(
    arguments: Mapping[str, Any] | None = None,
    *,
    writable: Collection[str] | None = None,
    **probe: Any,
) -> Iterator[Session | None]:
    """On an emulated GPU, keep what this block finds from the enclosing one: the caller reports it.

    The tensors in `arguments` may be touched only at their own elements, through whatever view the
    launcher makes of them, and written only if `writable` names them or is None. With no
    `arguments` each pointer is held to its own tensor. `probe` holds the other fields of a `Probe`.
    What the launcher swallows is raised at the end. With no emulated GPU this does nothing.
    """
    outer = current_session()
    if outer is None:
        yield None
        return
    bounds = None if arguments is None else _declared(outer.runtime, arguments, writable)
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
def _raising_swallowed(session: Session) -> Iterator[None]:
    """The first fault, or else the first thing that was unsupported, whatever the program made of
    it: it may have gone on without it, or have raised an error of its own."""
    try:
        yield
        session.catch_up()
    except (Exception, OverBudget):
        if not session.gpu.faults and not session.unsupported:
            raise
    if session.gpu.faults:
        raise session.gpu.faults[0]
    if session.unsupported:
        raise session.unsupported[0]


def _declared(
    runtime: Runtime | None, arguments: Mapping[str, Any], writable: Collection[str] | None
) -> dict[int, list[View]]:
    """The arguments' tensors by the address of their storage, the writable ones first."""
    declared = defaultdict(list)
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list | tuple) else (value,):
            if not isinstance(tensor, Tensor):
                continue
            allocation, _ = allocation_of(runtime, tensor.untyped_storage())
            is_writable = writable is None or name in writable
            layout = tensor.element_size(), tuple(tensor.shape), tensor.stride()
            extent = Extent(tensor.data_ptr(), *layout, is_writable)
            declared[allocation.address].append(View(name, allocation, extent, (extent,)))
    for views in declared.values():
        views.sort(key=lambda view: not view.tensor.is_writable)
    return dict(declared)
