"""gloo carries the GPU's tensors, as the host's. NCCL is not emulated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opstrata.emulator._base.patching import patched
from opstrata.emulator._runtime.session import unsupported


@contextmanager
def emulated_distributed() -> Iterator[None]:
    if not torch.distributed.is_available():
        yield
        return
    real = torch.distributed.init_process_group

    def init_process_group(backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        if backend is None or "nccl" in str(backend).lower():
            raise unsupported("NCCL needs real GPUs")
        return real(backend, *args, **kwargs)

    with patched([(torch.distributed, "init_process_group", init_process_group)]):
        yield
