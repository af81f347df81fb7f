"""Write the kernel and its `when`, with the op's own parameters.

At one token the arithmetic takes 2 us, and a loop over `*args` would take as long.
"""

import typing
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from opstrata.core import Declined, Op
from opstrata.kernels._inductor._build import Compiled

# The build for a call, or why there is none, and whether the call is small.
Found = tuple[Compiled | Declined, bool]

# `run` follows `find`, which spares a small call the second lookup. The note holds the arguments
# themselves, so that no other call, on any thread, can be mistaken for that one.
_SOURCE = """
def find({parameters}):
    global _note
    _key = ({key},)
    _build, _small = _seen.get(_key) or _learn(_key, {parameters})
    if _small:
        _note = (_build, {parameters})
    return _build

def run({parameters}):
    global _note
    _noted, _note = _note, None
    if _noted is not None and {same}:
        _build = _noted[0]
    else:
        _build, _note = find({parameters}), None
        if not _build:
            raise RuntimeError({refusal!r} + _build.reason)
    return _build([{tensors}]){result}
"""


def lookups(
    op: Op[..., Any], kernel: str, seen: Mapping[Any, Found], learn: Callable[..., Found]
) -> tuple[Any, Any]:
    """`learn(key, *arguments)` answers for a key that is not in `seen`."""
    names = list(op.signature.parameters)
    tensors = [name for name in names if op.signature.parameters[name].annotation is Tensor]
    facts = "{0}.dtype, {0}.shape, {0}.stride(), {0}.is_cpu"
    source = _SOURCE.format(
        parameters=", ".join(names),
        key=", ".join(facts.format(name) if name in tensors else name for name in names),
        same=" and ".join(f"_noted[{i}] is {name}" for i, name in enumerate(names, 1)),
        refusal=f"{op.name}: the kernel {kernel!r} cannot run: ",
        tensors=", ".join(tensors),
        result="" if typing.get_origin(op.signature.return_annotation) is tuple else "[0]",
    )
    scope: dict[str, Any] = {"_seen": seen, "_learn": learn, "_note": None, "__name__": __name__}
    exec(compile(source, f"<opstrata {op.name} {kernel}>", "exec"), scope)
    scope["run"].__defaults__ = op.reference.__defaults__
    return scope["find"], scope["run"]
