"""Keep an op's builds, and find the one for a call."""

import functools
import threading
import typing
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from opstrata.core import Declined, Op, Priority, get_op
from opstrata.kernels._inductor._build import BuildError, Compiled, build
from opstrata.kernels._inductor._layout import Layout, layout_of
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
        self._seen: dict[tuple[Any, ...], Compiled | Declined] = {}
        self.find, self.run = _lookups(op, self._seen, self._learn)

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

    def _learn(self, key: tuple[Any, ...], *args: Any) -> Compiled | Declined:
        with self._learning:  # So that "not compiled" is never noted after the build has landed.
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            found = self._seen[key] = self._choose(args)
        return found

    def _choose(self, args: tuple[Any, ...]) -> Compiled | Declined:
        arguments = dict(zip(self._names, args, strict=True))
        layout = layout_of(arguments, self._tokens, self._tables)
        if isinstance(layout, Declined):
            return layout
        if layout not in self._built and len(self._built) >= _MAX_BUILDS:
            return Declined(f"already holds its limit of {_MAX_BUILDS} builds")
        builds = self._built.get(layout, _NOT_BUILT)
        if isinstance(builds, Declined):
            return builds
        work = max(a.numel() for n, a in arguments.items() if n in self._tokens and a is not None)
        return builds[work >= _SERIAL_BELOW]


def _lookups(op: Op[..., Any], seen: object, learn: object) -> tuple[Any, Any]:
    """The kernel's `when` and the kernel. Loops over `*args` would double a decode step's call."""
    names = list(op.signature.parameters)
    tensors = [name for name in names if op.signature.parameters[name].annotation is Tensor]
    facts = "{0}.dtype, {0}.shape, {0}.stride(), {0}.is_cpu"
    key = ", ".join(facts.format(name) if name in tensors else name for name in names)
    several = typing.get_origin(op.signature.return_annotation) is tuple
    parameters = ", ".join(names)
    found = f"""_found = _seen.get(_key := ({key},))
    if _found is None:
        _found = _learn(_key, {parameters})"""
    source = f"""
def find({parameters}):
    {found}
    return _found

def run({parameters}):
    {found}
    if not _found:
        raise RuntimeError("{op.name}: the kernel {NAME!r} cannot run: " + _found.reason)
    return _found([{", ".join(tensors)}]){"" if several else "[0]"}
"""
    scope: dict[str, Any] = {"_seen": seen, "_learn": learn, "__name__": __name__}
    exec(compile(source, f"<opstrata {op.name} {NAME}>", "exec"), scope)
    scope["run"].__defaults__ = op.reference.__defaults__
    return scope["find"], scope["run"]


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
