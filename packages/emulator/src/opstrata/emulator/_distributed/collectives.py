"""Each of c10d's ops as NCCL runs it: which piece of a tensor goes to which rank.

A function here takes the group and then its op's arguments, by the names in the op's schema.
Ranks are the group's own.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from opstrata.emulator._distributed.buffers import contiguous, copied, dense, only, point_to_point
from opstrata.emulator._distributed.groups import Group
from opstrata.emulator._distributed.reductions import Reduction, reduction_for
from opstrata.emulator._distributed.regions import Region


@dataclass(frozen=True)
class Call:
    """One rank's side of a collective, a send or a receive. It holds no tensor.

    Attributes:
        name: As `torch.distributed` has it.
        sends: What each rank is sent, this one included.
        receives: Where the piece from each rank goes. In a reduction that is one place.
        root: The rank that gives or gets the whole.
        peer: The other rank of a send or a receive.
    """

    name: str
    sends: dict[int, Region] = field(default_factory=dict)
    receives: dict[int, Region] = field(default_factory=dict)
    reduction: Reduction | None = None
    root: int | None = None
    peer: int | None = None


@dataclass(frozen=True)
class Plan:
    """A call, and the tensors that it touches."""

    call: Call
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]


Plans = Iterator[Plan]


def _for_all(group: Group, region: Region) -> dict[int, Region]:
    return dict.fromkeys(range(group.size), region)


def _one_each(group: Group, regions: Sequence[Region]) -> dict[int, Region]:
    if len(regions) != group.size:
        raise ValueError(f"expected a tensor for each of {group.size} ranks, got {len(regions)}")
    return dict(enumerate(regions))


def _split(whole: Region, counts: Sequence[int]) -> dict[int, Region]:
    starts = itertools.accumulate(counts, initial=0)
    return dict(enumerate(map(whole.part, starts, counts)))


def _checked(group: Group, rank: int, what: str = "root rank") -> int:
    if not 0 <= rank < group.size:
        raise ValueError(f"invalid {what}: {rank}")
    return rank


def _require_like(tensors: Sequence[Tensor], model: Tensor) -> None:
    for index, each in enumerate(tensors):
        if each.dtype != model.dtype:
            raise ValueError(
                f"invalid tensor type at index {index} (expected {model.dtype}, got {each.dtype})"
            )
        if each.shape != model.shape:
            raise ValueError(
                f"invalid tensor size at index {index} "
                f"(expected {tuple(model.shape)}, got {tuple(each.shape)})"
            )


def _all_reduce_of(group: Group, tensor: Tensor, region: Region, reduce_op: Any) -> Plan:
    reduction, factors = reduction_for(reduce_op, region.dtype)
    pieces = _for_all(group, region)
    return Plan(Call("all_reduce", pieces, pieces, reduction), [tensor, *factors], [tensor])


def _all_reduce(group: Group, tensors: list[Tensor], reduce_op: Any, **_: Any) -> Plans:
    yield _all_reduce_of(group, tensors[0], contiguous(only(tensors)), reduce_op)


def _all_reduce_coalesced(group: Group, tensors: list[Tensor], reduce_op: Any, **_: Any) -> Plans:
    if len({each.dtype for each in tensors}) > 1:
        raise TypeError("Tensors must have identical type")
    for each in tensors:
        yield _all_reduce_of(group, each, dense(each), reduce_op)


def _reduce(group: Group, tensors: list[Tensor], reduce_op: Any, root_rank: int, **_: Any) -> Plans:
    region, is_root = contiguous(only(tensors)), _checked(group, root_rank) == group.rank
    reduction, factors = reduction_for(reduce_op, region.dtype)
    receives = _for_all(group, region) if is_root else {}
    call = Call("reduce", {root_rank: region}, receives, reduction, root_rank)
    yield Plan(call, [*tensors, *factors], tensors if is_root else [])


def _broadcast(group: Group, tensors: list[Tensor], root_rank: int, **_: Any) -> Plans:
    region = contiguous(only(tensors))
    if _checked(group, root_rank) == group.rank:
        others = {rank: region for rank in range(group.size) if rank != root_rank}
        yield Plan(Call("broadcast", sends=others, root=root_rank), tensors, [])
    else:
        yield Plan(Call("broadcast", receives={root_rank: region}, root=root_rank), [], tensors)


def _all_gather(
    group: Group, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], **_: Any
) -> Plans:
    contiguous(only(input_tensors))
    sends = _for_all(group, copied(input_tensors[0]))
    receives = _one_each(group, [copied(each) for each in output_tensors[0]])
    yield Plan(Call("all_gather", sends, receives), input_tensors, output_tensors[0])


def _all_gather_single(
    group: Group, output_tensor: Tensor, input_tensor: Tensor, **_: Any
) -> Plans:
    piece, whole = contiguous(input_tensor), contiguous(output_tensor)
    if piece.dtype != whole.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if piece.numel * group.size != whole.numel:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    call = Call("all_gather", _for_all(group, piece), _split(whole, [piece.numel] * group.size))
    yield Plan(call, [input_tensor], [output_tensor])


def _all_gather_coalesced(
    group: Group, outputs: list[Tensor], inputs: list[Tensor], **_: Any
) -> Plans:
    for whole, piece in zip(outputs, inputs, strict=True):
        yield from _all_gather_single(group, whole, piece)


def _reduce_scatter(
    group: Group,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    reduce_op: Any,
    **_: Any,
) -> Plans:
    contiguous(only(output_tensors))
    piece = copied(output_tensors[0])
    reduction, factors = reduction_for(reduce_op, piece.dtype)
    sends = _one_each(group, [copied(each) for each in input_tensors[0]])
    call = Call("reduce_scatter", sends, _for_all(group, piece), reduction)
    yield Plan(call, [*input_tensors[0], *factors], output_tensors)


def _reduce_scatter_single(
    group: Group, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Any, **_: Any
) -> Plans:
    whole, piece = dense(input_tensor), dense(output_tensor)
    if piece.dtype != whole.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if piece.numel * group.size != whole.numel:
        raise ValueError("input tensor must be the same size as output size times world size")
    reduction, factors = reduction_for(reduce_op, piece.dtype)
    sends = _split(whole, [piece.numel] * group.size)
    call = Call("reduce_scatter", sends, _for_all(group, piece), reduction)
    yield Plan(call, [input_tensor, *factors], [output_tensor])


def _reduce_scatter_coalesced(
    group: Group, outputs: list[Tensor], inputs: list[Tensor], reduce_op: Any, **_: Any
) -> Plans:
    for piece, whole in zip(outputs, inputs, strict=True):
        yield from _reduce_scatter_single(group, piece, whole, reduce_op)


def _gather(
    group: Group,
    output_tensors: list[list[Tensor]],
    input_tensors: list[Tensor],
    root_rank: int,
    **_: Any,
) -> Plans:
    sends = {_checked(group, root_rank): dense(only(input_tensors))}
    outputs = output_tensors[0] if root_rank == group.rank else []
    _require_like(outputs, input_tensors[0])
    receives = _one_each(group, [*map(dense, outputs)]) if root_rank == group.rank else {}
    yield Plan(Call("gather", sends, receives, root=root_rank), input_tensors, outputs)


def _scatter(
    group: Group,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    root_rank: int,
    **_: Any,
) -> Plans:
    receives = {_checked(group, root_rank): dense(only(output_tensors))}
    inputs = input_tensors[0] if root_rank == group.rank else []
    _require_like(inputs, output_tensors[0])
    sends = _one_each(group, [*map(dense, inputs)]) if root_rank == group.rank else {}
    yield Plan(Call("scatter", sends, receives, root=root_rank), inputs, output_tensors)


def _all_to_all(
    group: Group, output_tensors: list[Tensor], input_tensors: list[Tensor], **_: Any
) -> Plans:
    sends = _one_each(group, [contiguous(each) for each in input_tensors])
    receives = _one_each(group, [contiguous(each) for each in output_tensors])
    yield Plan(Call("all_to_all", sends, receives), input_tensors, output_tensors)


def _all_to_all_single(
    group: Group,
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    **_: Any,
) -> Plans:
    sends = _by_rows(group, input, input_split_sizes)
    receives = _by_rows(group, output, output_split_sizes)
    yield Plan(Call("all_to_all", sends, receives), [input], [output])


def _by_rows(group: Group, tensor: Tensor, rows: list[int]) -> dict[int, Region]:
    whole = contiguous(tensor)
    if not rows:
        if len(tensor) % group.size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        rows = [len(tensor) // group.size] * group.size
    if len(rows) != group.size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if sum(rows) != len(tensor) or min(rows) < 0:
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    width = math.prod(tensor.shape[1:]) * (2 if tensor.is_complex() else 1)
    return _split(whole, [count * width for count in rows])


def _barrier(group: Group, **_: Any) -> Plans:
    yield Plan(Call("barrier"), [], [])


def _send(group: Group, tensors: list[Tensor], dst: int, **_: Any) -> Plans:
    """NCCL has no tags."""
    sends = {_checked(group, dst, "peer rank"): point_to_point(only(tensors))}
    yield Plan(Call("send", sends=sends, peer=dst), tensors, [])


def _receive(group: Group, tensors: list[Tensor], src: int, **_: Any) -> Plans:
    receives = {_checked(group, src, "peer rank"): point_to_point(only(tensors))}
    yield Plan(Call("recv", receives=receives, peer=src), [], tensors)


def _lacked(name: str) -> Callable[..., Plans]:
    def refuse(group: Group, **_: Any) -> Plans:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {name}")

    return refuse


# By the op's name.
PLANNERS: dict[str, Callable[..., Plans]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce_coalesced,
    "reduce_": _reduce,
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gather_single,
    "allgather_into_tensor_coalesced_": _all_gather_coalesced,
    "allgather_coalesced_": _lacked("allgather_coalesced"),
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_single,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_coalesced,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "barrier": _barrier,
    "send": _send,
    "recv_": _receive,
    "recv_any_source_": _lacked("recvAnysource"),
}
