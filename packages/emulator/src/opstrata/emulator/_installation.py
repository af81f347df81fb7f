"""Start and end a session: patch Triton and torch for the outermost one, and restore them after."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from opstrata.emulator._device.install import emulated_torch, forget_hardware, presenting
from opstrata.emulator._session import Session, activated
from opstrata.emulator._triton.install import emulated_triton

# The patches are the whole process's, so blocks in different threads take turns.
_turn = threading.RLock()
_installed: set[Callable[[], AbstractContextManager[None]]] = set()


@contextmanager
def running(session: Session) -> Iterator[Session]:
    """Within the block, this session's GPU is the one that there is."""
    with _turn, ExitStack() as stack:
        if session.runtime is not None:
            stack.callback(forget_hardware)
        stack.enter_context(activated(session))
        stack.enter_context(_once(emulated_triton))
        if session.runtime is not None:
            stack.enter_context(_once(emulated_torch))
            stack.enter_context(presenting(session.runtime))
            forget_hardware()
        yield session


@contextmanager
def _once(install: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    if install in _installed:
        yield
        return
    _installed.add(install)
    try:
        with install():
            yield
    finally:
        _installed.remove(install)
