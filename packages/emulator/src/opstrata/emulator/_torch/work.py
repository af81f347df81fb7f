"""Give the GPU a piece of work that is written in Python, such as a collective."""

import array
import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from opstrata.emulator._base.cost import Bound, Step
from opstrata.emulator._runtime.races import FIRST_COLLECTIVE_STREAM, Mode
from opstrata.emulator._runtime.session import current_estimation, report_races
from opstrata.emulator._torch.binding import native
from opstrata.emulator._torch.runtime import runtime
from opstrata.emulator._torch.streams import ExternalStream

_collective_streams = itertools.count(FIRST_COLLECTIVE_STREAM)


def submit(
    name: str,
    run: Callable[[], object],
    reads: Sequence[torch.Tensor] = (),
    writes: Sequence[torch.Tensor] = (),
) -> None:
    """It goes on the current stream: `run` is called now, or in a capture at each replay.

    A graph keeps `run`, which therefore must not keep the tensors' memory in use.
    """
    touched = [(Mode.READ, each) for each in reads if each.numel()]
    touched += [(Mode.WRITE, each) for each in writes if each.numel()]
    layouts = array.array("q")  # As `check_work` in native/order/work.cpp reads them.
    for mode, tensor in touched:
        layouts.extend([mode, tensor.data_ptr(), tensor.itemsize, tensor.dim()])
        layouts.extend([*tensor.shape, *tensor.stride()])
    checked = functools.partial(_run_checked, name, run, layouts.tobytes(), len(touched))
    stream = runtime().current_stream()
    capture = runtime().capture_on_stream(stream)
    if capture is None:
        checked()
        return
    blocks = [runtime().block_at(tensor.data_ptr()) for _, tensor in touched]
    capture.add(stream, name, checked, [("a tensor", block) for block in blocks if block])


def _run_checked(name: str, run: Callable[[], object], layouts: bytes, count: int) -> None:
    run()
    estimation = current_estimation()
    if estimation is not None and count:
        estimation.add(Step(name, 0.0, Bound.HOST, doubts=("a collective's time is left out",)))
    stream = runtime().current_device, runtime().current_stream()
    if native().check_work(name.replace(" ", "_").encode(), *stream, layouts, count):
        report_races()


def show_to_other_ranks() -> None:
    """A collective starts. A rank that waits for it also waits for the current stream's work."""
    native().show_to_other_ranks(runtime().current_device, runtime().current_stream())


def collective_stream(device: int) -> torch.Stream:
    """A new stream of NCCL's own. A finding that involves it advises `work.wait()`."""
    stream: torch.Stream = ExternalStream(next(_collective_streams), device)
    return stream
