"""Calls that a group's own backend runs on the host, as gloo's and the fake one do."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.utils._pytree import tree_map_only

from opstrata.emulator._base.findings import Kind
from opstrata.emulator._distributed.deadlock import Wait
from opstrata.emulator._distributed.faults import raise_unless_allowed, users_line
from opstrata.emulator._distributed.groups import Group
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.world import Trouble


def work_in(results: Any) -> Any:
    """An op gives its `Work` last, or alone, and boxed as TorchScript's object."""
    return dist.Work.unbox(results[-1] if isinstance(results, tuple) else results)


class Staged:
    """Stands for a GPU tensor among an op's arguments."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.region = Region.of(tensor)


class HostTransfer:
    """A `Transfer` in which the backend is given copies of the GPU's tensors."""

    is_buffered = False

    def __init__(
        self, op: Callable[..., Any], arguments: dict[str, Any], targets: list[Region]
    ) -> None:
        copies: dict[Region, torch.Tensor] = {}

        def copy(staged: Staged) -> torch.Tensor:
            values = staged.region.read()
            if staged.region in targets:
                return copies.setdefault(staged.region, values)
            return values

        self.targets, self._copies = targets, copies
        on_host = tree_map_only(Staged, copy, arguments)
        on_host["process_group"] = _for_host_tensors(on_host["process_group"])
        self.work = work_in(op(**on_host))

    def is_ready(self) -> bool:
        return bool(self.work.is_completed())

    def finish(self) -> list[tuple[Region, torch.Tensor]]:
        self.work.wait()
        return list(self._copies.items())


def _for_host_tensors(boxed_group: Any) -> Any:
    """A group that has no backend for the host lends the GPU's to a twin."""
    group: Any = dist.ProcessGroup.unbox(boxed_group)
    host = torch.device("cpu")
    if host in group._device_types:
        return boxed_group
    backend = group._get_backend(torch.device("cuda"))
    twin: Any = dist.ProcessGroup(HashStore(), group.rank(), group.size())
    twin._register_backend(host, dist.ProcessGroup.BackendType.GLOO, backend)
    return twin.boxed()


def watch(group: Group, name: str, arguments: dict[str, Any], results: Any) -> None:
    """Count a collective that gloo has started, and wait for its ranks unless it is `async_op`.

    A rank that has skipped one of NCCL's is often found here. All else is left for gloo to report.
    """
    if group.world is None or group.size == 1:
        return
    channel, place = f"{group.key} host", users_line()
    text = f"{name}() on the host in {group.title} at {place}"
    number = group.world.announce(channel, text, dict.fromkeys(group.ranks))
    if arguments["async_op"]:
        return
    root = arguments.get("root_rank")
    # Which ranks it needs besides a root depends on gloo's algorithm.
    needed = group.ranks if root is None or group.size == 2 else [group.ranks[root]]
    wait = Wait(channel, number, needed, text, is_on_host=True)
    try:
        group.world.wait_for(group.key, wait, work_in(results).is_completed)
    except Trouble as trouble:
        if trouble.kind is not Kind.MISSING_RANK:
            raise_unless_allowed(trouble, name, place)
