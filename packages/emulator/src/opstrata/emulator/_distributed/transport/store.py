"""A store at which ranks meet listens only on loopback, if that is where they were told to meet.

torch's own listens on every interface, whatever the address. That includes torchrun's.
"""

import socket
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import TCPStore

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._distributed.transport.wire import LOOPBACK

_FIRST_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout")


def store_patches() -> list[Patch]:
    return [(TCPStore, "__init__", _on_loopback(TCPStore.__init__))]


def _on_loopback(make_store: Callable[..., None]) -> Callable[..., None]:
    def make(store: Any, *args: Any, **options: Any) -> None:
        if len(args) <= len(_FIRST_PARAMETERS):
            args, options = (), dict(zip(_FIRST_PARAMETERS, args, strict=False), **options)
        is_local = options.get("host_name") in (LOOPBACK, "localhost")
        if is_local and options.get("is_master") and options.get("master_listen_fd") is None:
            try:
                listener = socket.create_server((LOOPBACK, options["port"]))
            except OSError:
                pass  # The port is taken. torch shares it if the server is its own, else raises.
            else:
                options["port"] = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
        make_store(store, *args, **options)

    return make
