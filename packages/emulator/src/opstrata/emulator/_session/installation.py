"""Start and end a session: patch Triton and torch for the first, and undo that after the last."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from opstrata.emulator._distributed.install import emulated_distributed, finishing_calls
from opstrata.emulator._inductor import caches
from opstrata.emulator._inductor.install import emulated_inductor
from opstrata.emulator._runtime.session import Session, activated, current_runtime, record_races
from opstrata.emulator._torch.install import emulated_torch, forget_hardware, presenting
from opstrata.emulator._torch.runtime import NativeRuntime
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


_triton = _Shared(emulated_triton)
_device = (_Shared(emulated_inductor), _Shared(emulated_torch), _Shared(emulated_distributed))


@contextmanager
def running(session: Session) -> Iterator[Session]:
    """Within the block, this session's GPU is the one that there is."""
    state, outer = session.runtime, current_runtime()
    if state is None:
        with activated(session), _triton:
            yield session
        return
    assert isinstance(state, NativeRuntime)
    assert isinstance(outer, NativeRuntime | None)
    record_races()  # They are the enclosing session's.
    with ExitStack() as stack:
        caches.forget_compiled()
        stack.callback(_forget_hardware)
        for part in (*_device, activated(session), _triton, presenting(state, outer)):
            stack.enter_context(part)
        if outer is None:
            stack.enter_context(finishing_calls())
        _forget_hardware()
        stack.callback(caches.forget_compiled)
        yield session


def _forget_hardware() -> None:
    forget_hardware()
    caches.forget_facts()
