"""A process group that is asked for as NCCL's is made with gloo standing in, on loopback.

It keeps NCCL's name and devices, so "nccl" alone still refuses a tensor on the host.
`is_nccl_available` is left as torch was built, since programs that see True load libnccl.

Every way to make a group ends in torch's private `_new_process_group_helper`. Replacing that also
serves code that imported `init_process_group` before the emulation started.
"""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from opstrata.emulator._base.patching import Patch, variables_set
from opstrata.emulator._distributed.transport.meeting import with_world
from opstrata.emulator._runtime.session import unsupported

# gloo connects its ranks as the group is made, so that making one is a barrier.
_GLOO_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_GLOO_LAZY_INIT": None}
_NCCL_TIMEOUT = timedelta(minutes=10)
_NCCL_VERSION = 2 << 32 | 28 << 16 | 9  # 2.28.9, as torch packs it.


class ProcessGroupNCCL:
    """What torch's CPU build lacks. Programs name it to make their options."""

    NCCLConfig = SimpleNamespace

    class Options:
        """They tune NCCL's speed, and so change nothing here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("a ProcessGroupNCCL made by hand needs a real GPU; use new_group")


def nccl_patches() -> list[Patch]:
    c10d: Any = dist.distributed_c10d
    patches: list[Patch] = [
        (c10d, "_new_process_group_helper", _with_gloo_for_nccl(c10d._new_process_group_helper)),
        # With `device_id`, torch would split NCCL's communicator to make each later group.
        (c10d, "_get_split_source", lambda *args, **kwargs: None),
    ]
    if not dist.is_nccl_available():
        patches += [
            (c10d, "default_pg_nccl_timeout", _NCCL_TIMEOUT),
            (c10d, "ProcessGroupNCCL", ProcessGroupNCCL),
            (dist, "ProcessGroupNCCL", ProcessGroupNCCL),
            # torch logs the version with each error of such a group.
            (torch._C, "_nccl_version", lambda: _NCCL_VERSION),
            (torch._C, "_nccl_version_suffix", lambda: b""),
        ]
    return patches


def _with_gloo_for_nccl(make_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        name = arguments["backend"]
        config = dist.BackendConfig(name)
        backends = set(config.get_device_backend_map().values())
        if not backends & {"nccl", "gloo"}:
            return make_group(*args, **kwargs)

        if "nccl" in backends:
            arguments["backend"] = str(config).replace(":nccl", ":gloo")
            arguments["backend_options"] = None
        with variables_set(_GLOO_VARIABLES):
            if arguments["global_ranks_in_group"]:
                group, store = make_group(**arguments)
            else:
                group, store = with_world(make_group, arguments)
        # A rank that is left out gets a number.
        if "nccl" in backends and isinstance(group, dist.ProcessGroup):
            _name_as_asked(group, name, str(config))
        return group, store

    return make


def _name_as_asked(group: Any, name: str, config: str) -> None:
    """For `get_backend` and `get_backend_config`, and for later groups that take this one's."""
    world = dist.distributed_c10d._world
    _, store = world.pg_map[group]
    world.pg_map[group] = name, store
    world.pg_backend_config[group] = config
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
