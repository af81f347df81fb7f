"""What the emulator keeps for each process group."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from opstrata.emulator._distributed.faults import users_line
from opstrata.emulator._distributed.lanes import Lane
from opstrata.emulator._distributed.world import World

# Each lasts as long as torch's own, which may be longer than a block.
_groups: "weakref.WeakKeyDictionary[Any, Group]" = weakref.WeakKeyDictionary()
_worlds: "weakref.WeakKeyDictionary[Any, World]" = weakref.WeakKeyDictionary()


class Group:
    """One process group.

    Attributes:
        world: None if the other ranks are not known, as in a group that was put together by hand.
        ranks: The global number of each.
        key: The same on each of its ranks, and on no other group.
        is_nccl: Whether NCCL was asked for on GPUs.
        batch: While calls are coalesced, what they write.
    """

    def __init__(self, process_group: Any) -> None:
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()
        self.world: World | None = None
        self.ranks, self.key, self.title = list(range(self.size)), "", ""
        self.is_nccl = False
        self.batch: list[torch.Tensor] | None = None
        self._lanes: dict[tuple[torch.device, int | None], Lane] = {}
        if process_group in dist.distributed_c10d._world.pg_map and dist.group.WORLD in _worlds:
            self._join(process_group, _worlds[dist.group.WORLD])

    def _join(self, process_group: Any, world: World) -> None:
        config, name = dist.get_backend_config(process_group), process_group.group_name
        self.is_nccl = "cuda:nccl" in config
        if not self.is_nccl and ":gloo" not in config:
            return
        self.world, self.ranks = world, dist.get_process_group_ranks(process_group)
        self.key = f"{name}.{world.destroyed[name]}"
        is_default = process_group is dist.group.WORLD
        self.title = "the default group" if is_default else f"group {name} of {self.ranks}"

    def lane(self, device: torch.device, peer: int | None = None) -> Lane:
        """Sends and receives outside a batch have one for each peer."""
        if (device, peer) not in self._lanes:
            self._lanes[device, peer] = Lane(device)
        return self._lanes[device, peer]

    def drain(self) -> None:
        for lane in self._lanes.values():
            lane.drain()


def group_of(process_group: Any) -> Group:
    if process_group not in _groups:
        _groups[process_group] = Group(process_group)
    return _groups[process_group]


def add_world(default_group: Any, world: World) -> None:
    _worlds[default_group] = world
    weakref.finalize(default_group, world.close).atexit = False


def remove(process_group: Any) -> None:
    """Tell its other ranks that this one will make no more calls in it."""
    group = group_of(process_group)
    if group.world is not None:
        group.world.leave(group.key, group.ranks, str(users_line()))
        group.world.destroyed[process_group.group_name] += 1
    del _groups[process_group]
    if process_group in _worlds:
        _worlds.pop(process_group).close()
