"""Share cases among the processes that torchrun started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from opstrata.harness import machine
from opstrata.harness.errors import UsageError
from opstrata.harness.lookup import find_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the `size` that share a run, and its device."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def require_same(self, what: str, value: object) -> None:
        values = self.gather(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise UsageError(
                    f"ranks 0 and {rank} differ in {what} ({values[0]!s:.80} and {other!s:.80}), "
                    "so their results cannot share a file"
                )


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    """One rank, outside torchrun. Each takes the accelerator of its local rank."""
    device = find_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        if device.index is not None:
            torch.accelerator.set_device_index(device.index)
        yield Ranks(device)
        return
    if device.type != "cpu":
        device = find_device(f"{device.type}:{os.environ['LOCAL_RANK']}")
        torch.accelerator.set_device_index(device.index)
    # Only results travel, so gloo serves on any hardware. A rank may wait long for the others.
    distributed.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        ranks = Ranks(device, distributed.get_rank(), distributed.get_world_size())
        ranks.require_same("hardware", machine.hardware(device)["name"])
        ranks.require_same("versions", machine.versions())
        yield ranks
    finally:
        distributed.destroy_process_group()
