"""What torch asks of NCCL and CUDA without an op, such as to coalesce calls or to finish them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._distributed import groups
from opstrata.emulator._distributed.binding import register_timer
from opstrata.emulator._distributed.lanes import all_lanes


def method_patches() -> list[Patch]:
    group: Any = dist.ProcessGroup
    bindings: Any = torch._C
    backend = bindings._distributed_c10d.Backend
    patches: list[Patch] = [
        (group, "_start_coalescing", _for_nccl(_start_batch, group._start_coalescing)),
        (group, "_end_coalescing", _for_nccl(_end_batch, group._end_coalescing)),
        (backend, "supports_coalescing", _true_of_nccl(backend.supports_coalescing)),
        (group, "shutdown", _leaving(group.shutdown, drains=True)),
        (group, "abort", _leaving(group.abort, drains=False)),
        (Reducer, "__init__", _with_timer(Reducer.__init__)),
    ]
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        patches.append((bindings, name, _landing(getattr(bindings, name))))
    return patches


def _for_nccl(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(process_group: Any, device: torch.device) -> Any:
        group = groups.group_of(process_group)
        if group.is_nccl and torch.device(device).type == "cuda":
            return stand_in(group)
        return original(process_group, device)

    return method


def _start_batch(group: groups.Group) -> None:
    group.batch = []


def _end_batch(group: groups.Group) -> Any:
    outputs, group.batch = group.batch, None
    return group.lane(outputs[0].device).work(outputs) if outputs else None


def _true_of_nccl(original: Any) -> property:
    """Only of a group that has NCCL alone: with gloo on the host, one backend serves both."""

    def get(backend: Any) -> bool:
        gpu = torch.device("cuda")
        return original.fget(backend) or any(
            config == "cuda:nccl" and group._get_backend(gpu) is backend
            for group, config in dist.distributed_c10d._world.pg_backend_config.items()
        )

    return property(get)


def _leaving(original: Callable[[Any], None], drains: bool) -> Callable[[Any], None]:
    def method(process_group: Any) -> None:
        if drains:
            groups.group_of(process_group).drain()
        groups.remove(process_group)
        original(process_group)

    return method


def _with_timer(make_reducer: Callable[..., None]) -> Callable[..., None]:
    def make(*args: Any, **kwargs: Any) -> None:
        register_timer()
        make_reducer(*args, **kwargs)

    return make


def _landing(synchronize: Callable[..., None]) -> Callable[..., None]:
    """A wait for the whole GPU is a wait for its collectives too."""

    def stand_in(*device: int) -> None:
        synchronize(*device)
        index = device[0] if device else torch.cuda.current_device()
        for lane in all_lanes():
            if lane.device.index == index:
                lane.land()

    return stand_in
