"""A function whose source is written at its first call, since compiling source is slow."""

import builtins
import linecache
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from opstrata.core._torch import tracing

Writer = Callable[[], tuple[str, dict[str, Any]]]

_lock = threading.RLock()
# `write` returns None, once it has defined the global `call`.
_STUB = "def call(*args, **kwargs): return write() or call(*args, **kwargs)"
_UNWRITTEN: CodeType = compile(_STUB, "<opstrata>", "exec").co_consts[0]


class LazyFunction:
    """Holds a function that stays the same object for good, so that its holders follow a reload.

    `writer` gives the source of a function named `call`, and the global names that it reads. Only
    if it `is_traced` may Dynamo look into it.
    """

    def __init__(self, name: str, writer: Writer, is_traced: bool) -> None:
        self._name, self._writer, self._is_traced = name, writer, is_traced
        self._globals: dict[str, Any] = {"__builtins__": vars(builtins)}
        self._globals["write"] = tracing.constant_under_dynamo(lambda: self._write())  # noqa: PLW0108
        self.function = FunctionType(_UNWRITTEN, self._globals, name)
        self.function.__qualname__ = name
        self.reset()

    def reset(self) -> None:
        """Have it written anew at its next call."""
        with _lock:
            self._globals.pop("call", None)
            self._set_code(_UNWRITTEN.replace())  # A copy, since Dynamo keeps its state on code.

    def _write(self) -> None:
        with _lock:
            if "call" not in self._globals:
                source, names = self._writer()
                filename = f"<opstrata {self._name} {id(self):x}>"
                linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
                self._globals.update(names)
                exec(compile(source, filename, "exec"), self._globals)
            written = self._globals["call"]
            written.__qualname__ = self.function.__qualname__
            self.function.__defaults__ = written.__defaults__
            self.function.__kwdefaults__ = written.__kwdefaults__
            if self._is_traced:
                tracing.outside_a_trace(lambda: self._set_code(written.__code__))
            else:
                self._set_code(written.__code__)

    def _set_code(self, code: CodeType) -> None:
        if not self._is_traced:
            tracing.hide_from_dynamo(code)
        self.function.__code__ = code
        tracing.forget_parameters(self.function)
