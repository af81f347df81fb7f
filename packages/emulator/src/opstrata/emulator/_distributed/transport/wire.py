"""Short messages among the ranks, on loopback. A connection that ends shows that its rank has.

gloo cannot serve for these: a wait for it cannot be called off, nor be for any of several ranks.
"""

import json
import os
import socket
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

LOOPBACK = "127.0.0.1"

# It is given the sender's rank and each message, and then None.
Listener = Callable[[int, "list[Any] | None"], None]

_wires: "weakref.WeakSet[Wire]" = weakref.WeakSet()


class Wire:
    """This rank's connection to each other one.

    Attributes:
        address: What the others need in order to connect. No other wire has had it.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._server = socket.create_server((LOOPBACK, 0), backlog=size)
        self._password = uuid.uuid4().hex
        self.address = f"{self._server.getsockname()[1]} {self._password}"
        self._links: dict[int, socket.socket] = {}
        self._sending = threading.Lock()
        _wires.add(self)

    def connect(self, addresses: list[str], listener: Listener, timeout: float) -> None:
        """Every rank calls this, with each one's address. `listener` runs on other threads."""
        for peer, address in enumerate(addresses[: self._rank]):
            port, password = address.split()
            self._links[peer] = socket.create_connection((LOOPBACK, int(port)), timeout)
            self._links[peer].sendall(f"{password}{self._rank:8}".encode())
        with self._server:
            self._server.settimeout(timeout)
            while len(self._links) < len(addresses) - 1:
                self._accept(timeout)
        for peer, link in self._links.items():
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_read, args=(peer, link, listener), daemon=True).start()

    def _accept(self, timeout: float) -> None:
        link, _ = self._server.accept()
        link.settimeout(timeout)
        with link.makefile("rb", buffering=0) as unbuffered:
            greeting = unbuffered.read(len(self._password) + 8) or b""
        if greeting.startswith(self._password.encode()):
            self._links[int(greeting[-8:])] = link
        else:
            link.close()

    def send(self, peer: int, message: list[Any]) -> None:
        """If that rank has gone, the listener is told so instead."""
        with self._sending, suppress(OSError):
            self._links[peer].sendall(json.dumps(message).encode() + b"\n")

    def close(self) -> None:
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # Its reader then closes it.
        self._server.close()

    def let_go(self) -> None:
        """Close this process's copies of the sockets, and leave the connections as they are."""
        for each in (self._server, *self._links.values()):
            each.close()


def _read(peer: int, link: socket.socket, listener: Listener) -> None:
    rest = b""
    with link, suppress(OSError):
        while received := link.recv(1 << 16):
            *lines, rest = (rest + received).split(b"\n")
            for line in lines:
                listener(peer, json.loads(line))
    listener(peer, None)


def _after_fork_in_child() -> None:
    """A child, such as a data loader's, must not make its dead parent look alive."""
    for wire in _wires:
        wire.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
