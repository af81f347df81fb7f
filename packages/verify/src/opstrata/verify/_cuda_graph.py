"""Capture a CUDA graph so that a failure leaves the process as it was."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def capturing(device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    """Within the block, the work on this GPU goes into the graph that it gives."""
    graph = torch.cuda.CUDAGraph()
    # torch's own stream for captures belongs to the first GPU that needed one.
    stream = torch.cuda.Stream(device)
    # After a failure `torch.cuda.graph` leaves its stream current, so the one before is put back.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)):
        try:
            with torch.cuda.graph(graph, stream=stream):
                yield graph
        except BaseException:
            with suppress(RuntimeError):  # After a kernel's own error, every call fails.
                _reset_generator(device)
            raise


def _reset_generator(device: torch.device) -> None:
    """Some releases of torch leave it in capture mode until a capture has ended well."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(device)):
        torch.zeros(1, device=device)
