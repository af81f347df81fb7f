"""The ops that a CUDA extension would register with torch: empty stand-ins, or a preset's bodies.

torch has no public name for the classes behind `torch.ops`, for the function that one of them
calls (`_op`), or for undoing a library's registrations before it is collected (`_destroy`).
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket, _OpNamespace

from opstrata.emulator._base.patching import patched
from opstrata.emulator._session.preset import OpBody

_registered: list[OpBody] = []


@contextmanager
def _library(namespace: str) -> Iterator[torch.library.Library]:
    library = torch.library.Library(namespace, "FRAGMENT")
    try:
        yield library
    finally:
        library._destroy()


@contextmanager
def with_body(body: OpBody) -> Iterator[None]:
    """Within the block the op has this kernel. It is defined first, unless it is already."""
    if body in _registered:  # By an enclosing emulation with the same preset.
        yield
        return
    name = body.schema.partition("(")[0].strip()
    packet = vars(getattr(torch.ops, body.namespace)).get(name.partition(".")[0])
    if isinstance(packet, _StandInOp):
        raise ValueError(
            f"a preset cannot give torch.ops.{body.namespace}.{name} a body, since an enclosing "
            "emulation stands in for it; give the preset to that one"
        )
    with _library(body.namespace) as library:
        if not _is_defined(f"{body.namespace}::{name}"):
            library.define(body.schema)
        library.impl(name, body.function, body.key, allow_override=True)
        _registered.append(body)
        try:
            yield
        finally:
            _registered.remove(body)


def _is_defined(full_name: str) -> bool:
    name, _, overload = full_name.partition(".")
    try:
        torch._C._get_schema(name, overload)
    except RuntimeError:
        return False
    return True


class _StandInOp(OpOverloadPacket[..., Any]):
    """An op that has every overload. Each is really defined, so that it can be given a fake."""

    _library: torch.library.Library
    _respond: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._respond()

    def __hash__(self) -> int:
        """torch's own changes whenever an overload is added."""
        return hash(self._qualified_op_name)

    def __getattr__(self, key: str) -> Any:
        # Code that takes either a packet or an overload tells them apart by their attributes.
        is_overload_name = key.isidentifier() and key[0] != "_" and not hasattr(OpOverload, key)
        if not is_overload_name:
            return super().__getattr__(key)
        if key not in self.overloads():  # type: ignore[no-untyped-call]
            self._library.define(f"{self.__name__}.{key}() -> ()")
        overload = super().__getattr__(key)
        overload._op = self._respond
        return overload


@contextmanager
def defining_on_demand(namespaces: Collection[str], answer: Callable[[str], Any]) -> Iterator[None]:
    """Within the block, these namespaces have every op. A call goes to `answer`, with its name."""
    look_up = _OpNamespace.__getattr__
    libraries = ExitStack()

    def look_up_or_define(namespace: Any, name: str) -> Any:
        try:
            return look_up(namespace, name)
        except AttributeError:
            if namespace.name not in namespaces or name.startswith("__") or _is_being_defined():
                raise
        library = libraries.enter_context(_library(namespace.name))
        library.define(f"{name}() -> ()")
        packet: Any = look_up(namespace, name)
        packet._library = library
        packet._respond = lambda *args, **kwargs: answer(f"torch.ops.{namespace.name}.{name}")
        packet.__class__ = _StandInOp
        return packet

    with libraries, patched([(_OpNamespace, "__getattr__", look_up_or_define)]):
        yield


def _is_being_defined() -> bool:
    """`Library.define` looks an op up before it defines it."""
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.library"
