"""Let `torch.save` and `torch.load` keep a tensor on its emulated GPU."""

import torch
from torch import UntypedStorage

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._device import storages
from opstrata.emulator._device.runtime import runtime


def serialization_patch() -> Patch:
    """`register_package` cannot be undone, so the list that it adds to is replaced."""
    registry = torch.serialization._package_registry
    return torch.serialization, "_package_registry", [(0, _location, _restore), *registry]


def _location(storage: UntypedStorage) -> str | None:
    device = storages.device_of_storage(getattr(storage, "_untyped_storage", storage))
    return None if device is None else f"cuda:{device}"


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    if not location.startswith("cuda"):
        return None
    storages.place(storage, runtime().index_of(location))
    return storage
