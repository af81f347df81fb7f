"""Keep an op's builds, and find the one for a call."""

import functools
import threading
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.core import Declined, Op, Priority, get_op
from opstrata.kernels._inductor._build import BuildError, Compiled, build
from opstrata.kernels._inductor._layout import Layout, layout_of
from opstrata.kernels._inductor._lookup import Found, lookups
from opstrata.platforms import Requirement

NAME = "inductor"

# Waking other threads costs more than they save below this many elements, as in torch itself.
_SERIAL_BELOW = 32768
# A scalar that changes with every call, under a profile, must not compile for ever.
_MAX_BUILDS = 64
_MAX_SEEN = 1024
_NOT_BUILT = Declined(
    "not compiled for these dtypes, widths and options; call warmup(op, *example_args)"
)
_compiling = threading.RLock()  # Inductor's state is global.


class _Builds:
    def __init__(
        self, op: Op[..., Any], tokens: Mapping[str, int], tables: Collection[str]
    ) -> None:
        self._op = op
        self._tables = tables
        self._tokens = tokens
        self._learning = threading.Lock()
        self._names = tuple(op.signature.parameters)
        # The serial and the parallel build, or why there are none.
        self._built: dict[Layout, tuple[Compiled, Compiled] | Declined] = {}
        # Exact sizes and strides are quicker to look up than a layout is to work out.
        self._seen: dict[tuple[Any, ...], Found] = {}
        self.find, self.run = lookups(op, NAME, self._seen, self._learn)

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        arguments = self._op.bind(*args, **kwargs)
        layout = layout_of(arguments, self._tokens, self._tables)
        if isinstance(layout, Declined) or layout in self._built:
            return
        with _compiling:
            if layout in self._built or len(self._built) >= _MAX_BUILDS:
                return
            # A wrong call gets the reference's own error, and not one from the compiler.
            self._op.reference(
                *(a.to("meta") if isinstance(a, Tensor) else a for a in arguments.values())
            )
            try:
                serial = build(self._op.reference, layout, serial=True)
                alone = torch.get_num_threads() == 1
                parallel = serial if alone else build(self._op.reference, layout, serial=False)
                self._built[layout] = serial, parallel
            except BuildError as error:
                self._built[layout] = Declined(str(error))
                message = f"{self._op.name}: the kernel {NAME!r} will not serve: {error}"
                warnings.warn(message, stacklevel=3)
            with self._learning:
                self._seen.clear()

    def _learn(self, key: tuple[Any, ...], *args: Any) -> Found:
        with self._learning:  # So that "not compiled" is never noted after the build has landed.
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            found = self._seen[key] = self._choose(args)
        return found

    def _choose(self, args: tuple[Any, ...]) -> Found:
        arguments = dict(zip(self._names, args, strict=True))
        layout = layout_of(arguments, self._tokens, self._tables)
        if isinstance(layout, Declined):
            return layout, False
        if layout not in self._built and len(self._built) >= _MAX_BUILDS:
            return Declined(f"already holds its limit of {_MAX_BUILDS} builds"), False
        builds = self._built.get(layout, _NOT_BUILT)
        if isinstance(builds, Declined):
            return builds, False
        small = max(arguments[name].numel() for name in self._tokens) < _SERIAL_BELOW
        return builds[0 if small else 1], small


def register_inductor(
    op: Op[..., Any], *, tokens: Mapping[str, int], tables: Collection[str] = ()
) -> None:
    """Add the kernel "inductor" to a functional op with no optional tensor or keyword-only option.

    `tokens` maps each argument whose `shape[:k]` varies from call to call to that k. The first
    one's are the token counts, and each other one starts with the same sizes. `tables` names
    arguments that may have any number of rows.
    """
    builds = _Builds(op, tokens, tables)
    op.kernel(
        NAME,
        platform=Requirement("cpu"),
        when=builds.find,
        prepare=builds.prepare,
        priority=Priority.PERFORMANT,
    )(functools.wraps(op.reference)(builds.run))


def warmup(op: Op[..., Any] | str, /, *args: Any, **kwargs: Any) -> str | None:
    """Compile what `op` needs for calls like this one, and return the kernel that serves them.

    That covers every token count, for these dtypes, widths, options and number of dimensions, with
    each tensor contiguous or not as it is here. If compiling fails, it warns and the reference
    serves.
    """
    op = op if isinstance(op, Op) else get_op(op)
    arguments = op.bind(*args, **kwargs)
    with torch.no_grad():
        platform = op.explain(**arguments).platform
        for kernel in op.kernels.values():
            if kernel.prepare and not (kernel.platform and kernel.platform.rejects(platform)):
                kernel.prepare(*args, **kwargs)
        return op.explain(**arguments).selected
