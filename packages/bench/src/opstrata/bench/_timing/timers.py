"""Time several contenders against each other."""

import torch

from opstrata.bench._timing import graphs, interleaved
from opstrata.bench._timing.interleaved import Contender, Times


def time_contenders(
    contenders: list[Contender], arguments: interleaved.Arguments, moved: int, device: torch.device
) -> Times:
    """`moved` is the number of bytes that one call must read and write."""
    method = graphs if device.type == "cuda" else interleaved
    return method.time_contenders(contenders, arguments, moved, device)  # type: ignore[no-any-return]
