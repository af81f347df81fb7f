"""c10d's ops for the CUDA key, and a watch on those for the CPU.

An op has its group, its reduce op and its `Work` boxed, as TorchScript's objects.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from opstrata.emulator._distributed.collectives import PLANNERS
from opstrata.emulator._distributed.exchange import Exchange
from opstrata.emulator._distributed.faults import users_line
from opstrata.emulator._distributed.groups import Group, group_of
from opstrata.emulator._distributed.host import HostTransfer, Staged, watch
from opstrata.emulator._distributed.lanes import Job
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.unseen import unobserved, untraced
from opstrata.emulator._runtime.session import unsupported

_PUBLIC_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


class _Op:
    """One op that takes a process group and gives a `Work`."""

    def __init__(self, name: str) -> None:
        self.name, self.overload = name, getattr(torch.ops.c10d, name).default
        schema = self.overload._schema
        self._defaults = {each.name: each.default_value for each in schema.arguments}
        self._gives_outputs = len(schema.returns) == 2
        self.is_collective = "async_op" in self._defaults
        short = name.strip("_").removesuffix("_base")
        self._title = _PUBLIC_NAMES.get(short, short)

    def _named(self, values: tuple[Any, ...]) -> tuple[Group, dict[str, Any]]:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        arguments = self._defaults | dict(zip(self._defaults, values, strict=False))
        return group_of(dist.ProcessGroup.unbox(arguments["process_group"])), arguments

    def above_backends(self, keys: Any, *values: Any) -> Any:
        """A kernel for the CPU key could call gloo's only with the GIL, which deadlocks gloo."""
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        results = self.overload.redispatch(below, *values)
        if below.highestPriorityTypeId() == torch._C.DispatchKey.CPU:
            group, arguments = self._named(values)
            watch(group, self._title, arguments, results)
        return results

    def on_gpu(self, *values: Any) -> Any:
        with unobserved():
            group, arguments = self._named(values)
            if group.is_nccl and self.name in PLANNERS:
                jobs = self._nccl_jobs(group, arguments)
            else:
                jobs = [self._host_job(group, arguments)]
            device = _gpu_tensors(values[0], values[1])[0].device
            with torch.cuda.device(device):
                work = self._launch(group, jobs, device, arguments)
        return (values[0], work) if self._gives_outputs else work

    def _nccl_jobs(self, group: Group, arguments: dict[str, Any]) -> list[Job]:
        place, jobs = users_line(), []
        for plan in PLANNERS[self.name](group, **arguments):
            start = functools.partial(Exchange, group, plan.call, place)
            jobs.append(Job(plan.call.name, start, plan.reads, plan.writes))
        return jobs

    def _host_job(self, group: Group, arguments: dict[str, Any]) -> Job:
        """Each op has what it writes first, and then what it only reads."""
        if self.name == "recv_any_source_":
            raise unsupported("receiving a GPU tensor from any rank; name the source")
        first, *rest = arguments.values()
        reads, writes = _gpu_tensors(rest), _gpu_tensors(first)
        is_root = arguments.get("root_rank") == group.rank
        if self.name == "send" or (self.name == "broadcast_" and is_root):
            reads, writes = writes, []
        elif "tensors" in arguments and self.is_collective:
            reads = writes
        staged = tree_map_only(torch.Tensor, Staged, arguments)
        targets = [Region.of(each) for each in writes]
        start = functools.partial(HostTransfer, self.overload, staged, targets)
        return Job(self._title, start, reads, writes)

    def _launch(
        self, group: Group, jobs: list[Job], device: torch.device, arguments: dict[str, Any]
    ) -> Any:
        is_barrier = self.name == "barrier"
        if group.batch is None and not arguments.get("async_op", True):
            group.lane(device).run_here(jobs)
            if is_barrier:
                torch.cuda.current_stream().synchronize()
            return _finished_work()
        peer = arguments.get("dst", arguments.get("src")) if group.batch is None else None
        lane = group.lane(device, peer)
        lane.enqueue(jobs)
        outputs = _gpu_tensors(next(iter(arguments.values())))
        if group.batch is not None:
            group.batch += outputs
        return lane.boxed_work(outputs, is_barrier)


def _gpu_tensors(*values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda]


@functools.cache
def _finished_work() -> Any:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


@functools.cache
def _ops() -> list[_Op]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    found = [name.removeprefix("c10d::") for name in names if name.startswith("c10d::")]
    schemas = {name: str(getattr(torch.ops.c10d, name).default._schema) for name in found}
    return [_Op(name) for name in found if "c10d.Work" in schemas[name]]


@contextmanager
def registered_kernels() -> Iterator[None]:
    """Within the block they take the place of the kernels that were there."""
    library = torch.library.Library("c10d", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the first kernel that is replaced.
            for op in _ops():
                library.impl(op.name, untraced(op.on_gpu), "CUDA")
                if op.is_collective:
                    watching = untraced(op.above_backends)
                    library.impl(op.name, watching, "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
