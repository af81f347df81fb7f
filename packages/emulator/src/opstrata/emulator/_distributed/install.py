"""Turn torch.distributed's side of the emulation on and off."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opstrata.emulator._base.patching import patched

# Importing it adds the collectives' rules to the table.
from opstrata.emulator._distributed import collectives  # noqa: F401
from opstrata.emulator._distributed.nccl import nccl_patches
from opstrata.emulator._distributed.store import store_patches


@contextmanager
def emulated_distributed() -> Iterator[None]:
    patches = [*nccl_patches(), *store_patches()] if torch.distributed.is_available() else []
    with patched(patches):
        yield
