"""Move the bytes of host tensors from rank to rank, with a gloo group that nothing else uses."""

import zlib
from collections.abc import Callable
from typing import Any

import torch

Finish = Callable[[], object]


class Carrier:
    """A send and a receive meet if they have the same label and size.

    Each gives a function that waits for it, which is to be called once both have started.

    Raises:
        RuntimeError: From a method or that function, if the other rank has gone.
    """

    def __init__(self, rank: int, gloo: Any) -> None:
        self._rank, self._gloo = rank, gloo
        self._to_self: dict[str, torch.Tensor] = {}

    def send(self, peer: int, label: str, data: torch.Tensor) -> Finish:
        if not data.numel():
            return _nothing
        if peer == self._rank:
            self._to_self[label] = data
            return _nothing
        finish: Finish = self._gloo.send([data], peer, _tag(label, data)).wait
        return finish

    def receive(self, peer: int, label: str, buffer: torch.Tensor) -> Finish:
        if not buffer.numel():
            return _nothing
        if peer == self._rank:
            return lambda: buffer.copy_(self._to_self.pop(label))
        finish: Finish = self._gloo.recv([buffer], peer, _tag(label, buffer)).wait
        return finish


def _tag(label: str, data: torch.Tensor) -> int:
    """The size is part of it, since gloo aborts the process when sizes differ."""
    return zlib.crc32(f"{label} {data.nbytes}".encode()) >> 1


def _nothing() -> None:
    pass
