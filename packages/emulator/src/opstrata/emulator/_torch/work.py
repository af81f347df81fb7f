"""Give the GPU a piece of work that is written in Python, such as a collective."""

import itertools
from collections.abc import Callable, Sequence

import torch

from opstrata.emulator._torch.runtime import runtime
from opstrata.emulator._torch.streams import ExternalStream

_own_streams = itertools.count(2**20)


def submit(
    name: str,
    run: Callable[[], object],
    reads: Sequence[torch.Tensor] = (),
    writes: Sequence[torch.Tensor] = (),
) -> None:
    """It goes on the current stream: `run` is called now, or in a capture at each replay.

    A graph keeps `run`, which therefore must not keep the tensors' memory in use.
    """
    capture = runtime().capture_on_stream(runtime().current_stream())
    if capture is None:
        run()
        return
    blocks = [runtime().block_at(each.data_ptr()) for each in (*reads, *writes)]
    capture.add(name, run, [("a tensor", block) for block in blocks if block is not None])


def collective_stream(device: int) -> torch.Stream:
    """A new stream of NCCL's own. A finding that involves it advises `work.wait()`."""
    stream: torch.Stream = ExternalStream(next(_own_streams), device)
    return stream
