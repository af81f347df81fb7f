"""The store at which ranks meet listens only on loopback, if that is where they were told to meet.

torch's own listens on every interface, whatever the address.
"""

import importlib
import socket
from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._distributed.wire import LOOPBACK


def store_patches() -> list[Patch]:
    """For "tcp://" and "env://". A store that the program makes itself is left alone."""
    return [(importlib.import_module("torch.distributed.rendezvous"), "TCPStore", _tcp_store)]


def _tcp_store(*args: Any, **options: Any) -> Any:
    if options.get("is_master") and options.get("host_name") == LOOPBACK:
        try:
            listener = socket.create_server((LOOPBACK, options["port"]))
        except OSError:
            pass  # The port is taken. torch shares it if the server is its own, and else raises.
        else:
            options["port"] = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    return torch._C._distributed_c10d.TCPStore(*args, **options)
