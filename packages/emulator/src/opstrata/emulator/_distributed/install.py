"""Turn torch.distributed's side of the emulation on and off."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from opstrata.emulator._base.findings import KernelFault
from opstrata.emulator._base.patching import patched
from opstrata.emulator._distributed.lanes import all_lanes


@contextmanager
def emulated_distributed() -> Iterator[None]:
    if not torch.distributed.is_available():
        yield
        return
    # Only now, since these need what a build of torch may leave out.
    from opstrata.emulator._distributed.kernels import registered_kernels
    from opstrata.emulator._distributed.methods import method_patches
    from opstrata.emulator._distributed.nccl import nccl_patches
    from opstrata.emulator._distributed.transport.store import store_patches

    with patched([*nccl_patches(), *store_patches(), *method_patches()]), registered_kernels():
        yield


@contextmanager
def finishing_calls() -> Iterator[None]:
    """A block that ends well first finishes its calls, since other ranks need their bytes."""
    yield
    for lane in all_lanes():
        with suppress(KernelFault):  # It is recorded, and so fails the block.
            lane.drain()
