"""The child process of an isolated run. It sends its events, and signs of life between them."""

import enum
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import torch

from opstrata.harness.errors import UsageError
from opstrata.harness.processes import end_with_parent, hold_no_semaphore
from opstrata.verify import _emulator
from opstrata.verify._running.events import Finished
from opstrata.verify._running.job import Job
from opstrata.verify._running.runner import run_job

_BEAT_SECONDS = 0.25
# A thread that is in one of these modules, or in a copy of Triton's compiler, is compiling.
_COMPILERS = (
    "opstrata.emulator._base.building",
    "opstrata.emulator._lowering",
    "subprocess",
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch.utils.cpp_extension",
)


class Signal(enum.Enum):
    """What the child sends besides events and errors."""

    WORKING = enum.auto()
    COMPILING = enum.auto()
    DONE = enum.auto()


def work(
    rebuild: Callable[[], Job], earlier: list[Finished], pipe: Connection, threads: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops the child.
    end_with_parent()
    hold_no_semaphore()
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            pipe.send(message)

    try:
        torch.set_num_threads(threads)
        job = rebuild()
        _Heartbeat(send).start()
        for event in run_job(job, earlier):
            send(event)
        sys.stdout.flush()
        send(Signal.DONE)
    except UsageError as error:
        send(error)
    except Exception:
        send(RuntimeError(f"the verifier itself failed:\n{traceback.format_exc()}"))


class _Heartbeat(threading.Thread):
    """A thread that tells the parent while a case is compiling or being emulated.

    Neither is a hang. The emulator has limits of its own.
    """

    def __init__(self, send: Callable[[Signal], None]) -> None:
        super().__init__(daemon=True)
        self._send, self._watched = send, threading.get_ident()
        self._was_compiling = False
        if _emulator.HAS_TRITON:
            self._hook_triton()

    def _hook_triton(self) -> None:
        """Its passes hold the interpreter, so this thread may get no turn once they start."""
        from triton import knobs

        earlier = knobs.runtime.jit_cache_hook

        def before_compiling(*args: Any, **kwargs: Any) -> Any:
            self._was_compiling = True
            self._send(Signal.COMPILING)
            return None if earlier is None else earlier(*args, **kwargs)

        knobs.runtime.jit_cache_hook = before_compiling

    def run(self) -> None:
        while True:
            work_before = _emulator.work_done()
            time.sleep(_BEAT_SECONDS)
            is_compiling = _is_in_a_compiler(sys._current_frames().get(self._watched))
            if is_compiling and not self._was_compiling:
                self._send(Signal.COMPILING)
            elif not is_compiling and (self._was_compiling or _emulator.work_done() != work_before):
                self._send(Signal.WORKING)
            self._was_compiling = is_compiling


def _is_in_a_compiler(frame: FrameType | None) -> bool:
    while frame is not None:
        module = str(frame.f_globals.get("__name__", ""))
        if module.startswith(_COMPILERS):
            return True
        if module.endswith(".compiler.compiler") or frame.f_code.co_name == "_do_compile":
            return True
        frame = frame.f_back
    return False
