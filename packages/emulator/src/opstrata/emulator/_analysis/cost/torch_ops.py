"""Estimate one of torch's ops, by how its CUDA kernel is known to go about the work."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opstrata.emulator._analysis.cost import products
from opstrata.emulator._analysis.cost.hardware import (
    ISSUE_SHARE,
    LAUNCH_US,
    SECTOR,
    THREADS_RESIDENT,
    Hardware,
    overlapped,
)
from opstrata.emulator._base.cost import Bound, Step

_VECTOR = 16  # The bytes of a thread's widest load.
_ISSUED_LANES = 128 * ISSUE_SHARE  # By one multiprocessor in a cycle.
# Instructions for each element: of a plain op, of a random number, of a softmax, and of sorting
# by four bits of a key.
_PLAIN, _RANDOM, _SOFTMAX, _SORTING = 8, 60, 30, 100
_TENSORS_IN_A_LAUNCH = 64  # Of a `_foreach_` op, as many as its arguments have room for.
_ROW_SORTED_ON_CHIP = 4096  # In elements.
_ROW_KEPT_ON_CHIP = 48 * 2**10  # In bytes, by a softmax.


@dataclass(frozen=True)
class OpCall:
    """One call of an op on the GPU.

    Attributes:
        op: The overload.
        arguments: By name.
        reads: The GPU's tensors whose values it uses.
        writes: Those that it makes or changes.
    """

    op: Any
    arguments: Mapping[str, Any]
    reads: list[Tensor]
    writes: list[Tensor]

    @property
    def family(self) -> str:
        return family_of(self.op)


def family_of(op: Any) -> str:
    """An overload's name with no namespace, overload, or underscores at the ends."""
    return str(op.overloadpacket.__name__).strip("_")


@dataclass
class _Needs:
    """What an op's kernels need. It starts as one pass over each tensor, with wide loads.

    Attributes:
        reads: The bytes of each tensor that is read, by its address.
        written: Bytes.
        elements: How many it works on.
        in_flight: The bytes that each thread asks for before it waits.
        again: Bytes that it moves through memory besides.
        through_l2: Bytes that it moves through L2 besides.
        instructions: For each element.
        threads: The most that it can keep busy.
    """

    reads: dict[int, float]
    written: float
    elements: int
    in_flight: float = _VECTOR
    again: float = 0.0
    through_l2: float = 0.0
    instructions: float = _PLAIN
    threads: float = math.inf
    launches: int = 1
    product: products.Product | None = None
    doubts: list[str] = field(default_factory=list)

    @property
    def read(self) -> float:
        return sum(self.reads.values())


def estimate_op(call: OpCall, hardware: Hardware, left_in_l2: Callable[[int], float]) -> Step:
    """`left_in_l2` gives the share of the tensor at an address that earlier steps have left."""
    needs = _Needs(
        # Of views that start together, the largest has the last word.
        {each.data_ptr(): bytes_touched(each) for each in sorted(call.reads, key=bytes_touched)},
        sum(map(bytes_touched, call.writes)),
        max(tensor.numel() for tensor in (*call.reads, *call.writes)),
    )
    _adjustment_for(call)(needs, call, hardware)
    missed = sum(size * (1 - left_in_l2(address)) for address, size in needs.reads.items())
    moved = missed + needs.written + needs.again
    threads = min(hardware.multiprocessors * THREADS_RESIDENT, needs.threads)
    busy = min(hardware.multiprocessors, math.ceil(threads / THREADS_RESIDENT))
    trips = math.ceil((needs.read + needs.again) / (threads * needs.in_flight))
    latency = hardware.latency((missed + needs.again) / max(needs.read + needs.again, 1))
    issue = needs.elements * needs.instructions / (busy * _ISSUED_LANES)
    limits = {
        Bound.MEMORY: hardware.memory_us(moved),
        Bound.L2: hardware.l2_us(needs.read + needs.written + needs.again + needs.through_l2),
        Bound.LATENCY: trips * latency / hardware.clock_mhz,
        Bound.ISSUE: issue / hardware.clock_mhz,
    }
    if needs.product is not None:
        limits[needs.product.bound] = needs.product.us
    bound, launches = max(limits, key=limits.__getitem__), needs.launches * LAUNCH_US
    if busy < hardware.multiprocessors / 2 and bound in (Bound.LATENCY, Bound.ISSUE):
        bound = Bound.FEW_PROGRAMS
    return Step(
        call.op.name().partition(".")[0],
        launches + overlapped(*limits.values()),
        bound,
        round(moved),
        0 if needs.product is None else round(needs.product.flops),
        {each: us for each, us in limits.items() if us} | {Bound.LAUNCH: launches},
        doubts=tuple(needs.doubts),
    )


def joined_foreach(name: str, steps: list[Step]) -> Step:
    """From the steps of a `_foreach_` op's tensors, each by itself."""
    shared = Bound.MEMORY, Bound.L2, Bound.ISSUE
    limits = {bound: sum(step.limits.get(bound, 0.0) for step in steps) for bound in shared}
    launches = math.ceil(len(steps) / _TENSORS_IN_A_LAUNCH) * LAUNCH_US
    return Step(
        name,
        launches + overlapped(*limits.values()),
        max(limits, key=limits.__getitem__),
        sum(step.bytes for step in steps),
        limits=limits | {Bound.LAUNCH: launches},
        doubts=tuple(dict.fromkeys(doubt for step in steps for doubt in step.doubts)),
    )


def bytes_touched(tensor: Tensor) -> float:
    """Those of the sectors in which its elements lie."""
    axes = sorted(
        (stride, size)
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if stride and size > 1
    )
    touched = span = float(tensor.itemsize)
    for stride, size in axes:
        step = stride * tensor.itemsize
        is_gapless = step - span < SECTOR and touched == span
        span += step * (size - 1)
        touched = span if is_gapless else max(touched, SECTOR) * size
    return touched


def _elementwise(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """Unless all its tensors are dense and alike, each thread takes one element at a time."""
    if torch.Tag.nondeterministic_seeded in call.op.tags:
        needs.instructions = _RANDOM
    result = call.writes[0]
    per_element = needs.read / result.numel()
    needs.in_flight = max(per_element * _VECTOR / result.itemsize, _VECTOR)
    if all(_is_laid_out_like(tensor, result) for tensor in (*call.reads, *call.writes)):
        return
    needs.in_flight = per_element or _VECTOR
    needs.instructions += _PLAIN * len((*call.reads, *call.writes))  # To find each element.
    for tensor in call.reads:
        if _innermost_stride(tensor, result) > 1:
            needs.through_l2 += result.numel() * SECTOR - bytes_touched(tensor)


def _copy(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """Between dense tensors of one dtype it is a memcpy, which takes whole vectors at a time."""
    _elementwise(needs, call, hardware)
    result = call.writes[0]
    tensors = *call.reads, *call.writes
    if all(each.dtype == result.dtype and _is_laid_out_like(each, result) for each in tensors):
        needs.instructions = _PLAIN * result.itemsize / _VECTOR


def _is_laid_out_like(tensor: Tensor, result: Tensor) -> bool:
    if tensor.shape != result.shape or bytes_touched(tensor) != tensor.nbytes:
        return False
    axes = zip(tensor.shape, tensor.stride(), result.stride(), strict=True)
    return all(size == 1 or own == theirs for size, own, theirs in axes)


def _innermost_stride(tensor: Tensor, result: Tensor) -> int:
    """The tensor's, along the axis on which neighbouring threads write the result."""
    axes = [axis for axis in range(-result.dim(), 0) if result.shape[axis] > 1]
    axis = min(axes, key=result.stride, default=None)
    if axis is None or tensor.dim() < -axis or tensor.shape[axis] == 1:
        return 0
    return tensor.stride(axis)


def _one_pass(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    needs.in_flight = 2 * _VECTOR


def _norm_backward(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """One kernel gives the input's gradient, and another reads all again for the weight's."""
    needs.again, needs.launches = needs.read * (1 - hardware.kept_in_l2(needs.read)), 2


def _softmax(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """A long row is read for its maximum, its sum and its result. Backward has only two passes."""
    rows = call.reads[0]
    row = rows.shape[call.arguments["dim"]] * rows.itemsize if rows.dim() else 0
    needs.instructions = _SOFTMAX
    if row > _ROW_KEPT_ON_CHIP:
        again = rows.nbytes * (1 if "backward" in call.family else 2)
        kept = hardware.kept_in_l2(2 * hardware.multiprocessors * row)
        needs.again, needs.through_l2 = again * (1 - kept), again * kept
        # A row has a multiprocessor to itself, and half of the threads that would fit there.
        needs.in_flight, needs.threads = _VECTOR / 2, rows.nbytes / row * THREADS_RESIDENT


def _gather(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """It reads no more of its first tensor than it picks."""
    source, *indices = call.reads
    picks = max((index.numel() for index in indices), default=1)
    needs.elements = max(call.writes[0].numel(), picks)
    picked = max(needs.elements * source.itemsize, picks * SECTOR)
    needs.reads[source.data_ptr()] = min(needs.reads[source.data_ptr()], picked)


def _scatter(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """In place, it touches no more of its target than it is given values for."""
    target = call.reads[0]
    if target.data_ptr() != call.writes[0].data_ptr():
        needs.launches = 2  # It copies the target first.
        return
    places, each = _places_written(call.arguments, target)
    needs.elements = places * each
    needs.written = min(needs.written, places * max(each * target.itemsize, SECTOR))
    adds = call.arguments.get("accumulate") or call.family.endswith(("add", "reduce"))
    needs.reads[target.data_ptr()] = needs.written if adds else 0


def _places_written(arguments: Mapping[str, Any], target: Tensor) -> tuple[int, int]:
    """How many its indices pick, and the elements at each. A mask is taken to pick them all."""
    if "indices" not in arguments:
        is_by_slice = arguments["index"].dim() < target.dim() and "dim" in arguments
        each = target.numel() // target.shape[arguments["dim"]] if is_by_slice else 1
        return arguments["index"].numel(), each
    axis, each, shapes = 0, target.numel(), []
    for index in arguments["indices"]:
        is_mask = index is not None and index.itemsize == 1
        if index is not None:
            each //= index.numel() if is_mask else target.shape[axis]
            shapes.append((index.numel(),) if is_mask else index.shape)
        axis += index.dim() if is_mask else 1
    sizes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return math.prod(map(max, sizes)), each


def _sort(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """By radix. A long row goes through memory with its indices, for each byte of its keys."""
    keys = call.reads[0]
    if not keys.dim() or keys.shape[call.arguments["dim"]] <= _ROW_SORTED_ON_CHIP:
        needs.instructions, needs.launches = 2 * keys.itemsize * _SORTING, 3
        needs.again = 2 * needs.written
        return
    passes = keys.itemsize + 2  # It also sorts by row.
    needs.again, needs.launches = 2 * passes * needs.written, 3 + passes


def _top_k(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """It reads the keys once for each of their bytes, to find the least of the best."""
    again = needs.read * call.reads[0].itemsize
    needs.again, needs.through_l2 = again * (1 - hardware.kept_in_l2(needs.read)), again
    needs.instructions, needs.launches = _SORTING, 3
    needs.in_flight = call.reads[0].itemsize


def _scan(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    """Along any axis but the last, one thread goes through each column."""
    source, axis = call.reads[0], call.arguments.get("dim")
    needs.in_flight = source.itemsize
    if axis is not None and source.dim() and math.prod(source.shape[axis:][1:]) > 1:
        needs.threads = source.numel() / source.shape[axis]


def _product(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    needs.product = products.FAMILIES[call.family](
        {**call.arguments, "result": call.writes[0]}, hardware
    )
    needs.in_flight, needs.instructions = 4 * _VECTOR, 0


def _unknown(needs: _Needs, call: OpCall, hardware: Hardware) -> None:
    needs.doubts.append("only its bytes are counted, so it may take much longer")


_Adjustment = Callable[[_Needs, OpCall, Hardware], None]
_FAMILIES: dict[_Adjustment, str] = {
    _copy: "copy",
    _elementwise: """fill zero arange linspace masked_fill where triu tril flip roll eye
        native_dropout native_dropout_backward floor_divide""",
    _one_pass: """sum mean amax amin max min aminmax argmax argmin any all prod var std var_mean
        std_mean norm linalg_vector_norm count_nonzero nonzero equal cat bincount histc
        native_layer_norm fused_rms_norm searchsorted bucketize mv addmv dot repeat_interleave""",
    _norm_backward: """native_layer_norm_backward fused_rms_norm_backward native_group_norm
        native_group_norm_backward native_batch_norm native_batch_norm_backward""",
    _softmax: "softmax log_softmax softmax_backward_data log_softmax_backward_data",
    _gather: "index index_select gather take nll_loss_forward nll_loss_backward",
    _scatter: """index_put_impl index_add index_copy index_fill index_reduce scatter scatter_add
        scatter_reduce put""",
    _sort: "sort",
    _top_k: "topk kthvalue median",
    _scan: "cumsum cumprod logcumsumexp masked_select embedding_dense_backward",
    _product: " ".join(products.FAMILIES),
}
_ADJUSTMENTS = {name: adjust for adjust, names in _FAMILIES.items() for name in names.split()}
_ELEMENTWISE_TAGS = (torch.Tag.pointwise, torch.Tag.nondeterministic_seeded)


def _adjustment_for(call: OpCall) -> _Adjustment:
    if not call.reads:  # It only fills its result.
        return _elementwise
    if not call.writes:  # It tells the host a number, or finds nothing.
        return _one_pass
    if call.family in _ADJUSTMENTS:
        return _ADJUSTMENTS[call.family]
    if any(tag in call.op.tags for tag in _ELEMENTWISE_TAGS):
        return _elementwise
    is_alike = all(tensor.shape == call.writes[0].shape for tensor in call.reads)
    if call.family.endswith("_backward") and is_alike:  # As those of activations are.
        return _elementwise
    return _unknown
