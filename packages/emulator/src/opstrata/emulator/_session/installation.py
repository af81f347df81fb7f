"""Start and end a session: patch Triton and torch for the first, and undo that after the last."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from opstrata.emulator._device.install import emulated_torch, forget_hardware, presenting
from opstrata.emulator._runtime.session import Session, activated
from opstrata.emulator._triton.install import emulated_triton

# A session is the whole process's, so opstrata's own tools, in different threads, take turns.
turn = threading.RLock()


class _Shared:
    """Patches that stay for as long as any session uses them."""

    def __init__(self, install: Callable[[], AbstractContextManager[None]]) -> None:
        self._install = install
        self._installed = ExitStack()
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._installed.enter_context(self._install())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._installed.close()


_triton, _torch = _Shared(emulated_triton), _Shared(emulated_torch)


@contextmanager
def running(session: Session) -> Iterator[Session]:
    """Within the block, this session's GPU is the one that there is."""
    with ExitStack() as stack:
        if session.runtime is not None:
            stack.callback(forget_hardware)
        stack.enter_context(activated(session))
        stack.enter_context(_triton)
        if session.runtime is not None:
            stack.enter_context(_torch)
            stack.enter_context(presenting(session.runtime))
            forget_hardware()
        yield session
