"""How c10d's ops run on the emulated GPU: the group's backend is given host aliases of the tensors.

Each op gives a `Work`, which the program waits for. In a capture it does nothing, and a replay
waits for it at once. An op has its group and its work boxed, as TorchScript's objects.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from opstrata.emulator._runtime.session import unsupported
from opstrata.emulator._torch.graphs import is_capturing
from opstrata.emulator._torch.ops.rules import body, give_trait

_COLLECTIVES = """_allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_
    allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ alltoall_ alltoall_base_
    barrier broadcast_ gather_ reduce_ reduce_scatter_ reduce_scatter_tensor_coalesced_ scatter_"""
# A replay that waited for each in turn would hang where two ranks both send first.
_POINT_TO_POINT = "recv_ recv_any_source_ send"


def _body_for(name: str) -> Callable[..., Any]:
    op = getattr(torch.ops.c10d, name).default
    group_position = [each.name for each in op._schema.arguments].index("process_group")
    gives_outputs = len(op._schema.returns) == 2

    def run(*args: Any) -> Any:
        if not is_capturing():
            arguments = list(args)
            arguments[group_position] = _for_host_tensors(arguments[group_position])
            return op(*arguments)
        if name in _POINT_TO_POINT.split():
            raise unsupported("a CUDA graph that sends to or receives from one rank")
        return (args[0], _finished_work()) if gives_outputs else _finished_work()

    return run


def _for_host_tensors(boxed_group: Any) -> Any:
    """A group that has no backend for the host, as NCCL's, lends the GPU's to a twin."""
    group: Any = dist.ProcessGroup.unbox(boxed_group)
    host = torch.device("cpu")
    if host in group._device_types:
        return boxed_group
    backend = group._get_backend(torch.device("cuda"))
    unused_store = torch._C._distributed_c10d.HashStore()
    twin: Any = dist.ProcessGroup(unused_store, group.rank(), group.size())
    twin._register_backend(host, dist.ProcessGroup.BackendType.GLOO, backend)
    return twin.boxed()


def _finished_work() -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


if dist.is_available():
    for _name in f"{_COLLECTIVES} {_POINT_TO_POINT}".split():
        body(f"c10d::{_name}")(_body_for(_name))
        give_trait("collective", f"c10d::{_name}")
