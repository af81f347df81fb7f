"""Add each of torch's ops to the estimate that is running. native/estimating.h tells of them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._analysis.cost.hardware import HOST_LINK_BYTES_PER_US, LAUNCH_US, WAIT_US
from opstrata.emulator._analysis.cost.torch_ops import (
    OpCall,
    estimate_op,
    family_of,
    joined_foreach,
)
from opstrata.emulator._base.cost import Bound, Step
from opstrata.emulator._runtime.session import current_estimation
from opstrata.emulator._torch.binding import BODY_KEY, own_library
from opstrata.emulator._torch.runtime import runtime

# These write their first tensor without reading it.
_OVERWRITING = ["copy", "fill", "zero", "normal", "uniform", "random", "bernoulli", "exponential"]
_MADE_UP = "the host reads values that were made up, and may go another way than on a GPU"


@functools.cache
def listen_for_ops() -> None:
    own_library().define(
        "hear_of_op(str name, str overload, Any[] arguments, Any[] results, bool is_computed, "
        "bool waits) -> bool"
    )
    own_library().impl("hear_of_op", _hear_of_op, BODY_KEY)


def _hear_of_op(
    name: str,
    overload: str,
    arguments: list[Any],
    results: list[Any],
    is_computed: bool,
    waits: bool,
) -> bool:
    """Gives whether any of its inputs were made up."""
    estimation = current_estimation()
    # Compiling makes a few real tensors, which the next call will not. This has no public name.
    if estimation is None or torch._guards.CompileContext.try_get() is not None:
        return False
    namespace, _, short = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    call = _call_of(op, arguments, results)
    reads, writes = ([each.data_ptr() for each in side] for side in (call.reads, call.writes))
    has_made_up_inputs = estimation.is_any_made_up(reads)
    if has_made_up_inputs or not is_computed:
        for tensor in call.writes:
            estimation.mark_made_up(tensor.data_ptr(), tensor.is_floating_point())

    crosses = call.family == "copy" and not (call.reads and call.writes)
    has_kernel = call.writes or (waits and call.reads and call.family != "local_scalar_dense")
    if has_kernel and not crosses:
        step = estimate_op(call, estimation.hardware, estimation.left_in_l2)
        estimation.add(step, [*reads, *writes])
    if waits or (crosses and (call.reads or call.writes)):
        size = sum(each.nbytes for each in (*call.reads, *call.writes)) if crosses else 0
        us = (WAIT_US if waits else LAUNCH_US) + size / HOST_LINK_BYTES_PER_US
        doubts = (_MADE_UP,) if has_made_up_inputs else ()
        estimation.add(Step(name, us, Bound.HOST, size, limits={Bound.HOST: us}, doubts=doubts))
    return has_made_up_inputs


def begin_foreach() -> None:
    if (estimation := current_estimation()) is not None:
        estimation.begin_group()


def end_foreach(name: str) -> None:
    if (estimation := current_estimation()) is not None:
        estimation.end_group(functools.partial(joined_foreach, name))


def _call_of(op: Any, arguments: Sequence[Any], results: Sequence[Any]) -> OpCall:
    schema = op._schema
    named, reads, writes = {}, [], []
    for place, (parameter, value) in enumerate(zip(schema.arguments, arguments, strict=True)):
        named[parameter.name] = value
        if parameter.is_write:
            writes += _on_gpu(value)
        is_overwritten = place == 0 and parameter.is_write and family_of(op) in _OVERWRITING
        if not parameter.is_out and not is_overwritten:
            reads += _on_gpu(value)
    for returned, value in zip(schema.returns, results, strict=True):
        if not returned.is_write:
            writes += _on_gpu(value)
    return OpCall(op, named, reads, writes)


def _on_gpu(value: Any) -> list[Tensor]:
    """By their memory, since a graph's steps hold the GPU's tensors as the host's."""
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in _on_gpu(member)]
    if not isinstance(value, Tensor) or not value.numel():
        return []
    block = runtime().block_at(value.data_ptr())
    return [value] if block is not None and block.device is not None else []
