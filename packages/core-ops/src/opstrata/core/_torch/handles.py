"""Libraries, and the handles in `torch.ops`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket  # What torch.ops holds; no public name.

from opstrata.core._torch.dispatch import find

__all__ = ["OpOverload", "OpOverloadPacket"]

Function = Callable[..., Any]

_parse_schema = find("_C.parse_schema")
# TorchScript knows an op by the identity of its handle's function.
_tell_torchscript = find("jit._builtins._register_builtin")


def put_in_front(overload: OpOverload, wrap: Callable[[Function], Function]) -> None:
    """Have a new op's handles call `wrap(their own way into the dispatcher)`."""
    packet = overload.overloadpacket
    # A packet with several overloads has to choose among them, and torch renews it for each.
    for handle in [overload, packet] if len(packet.overloads()) == 1 else [overload]:
        with contextlib.suppress(AttributeError, TypeError):
            # A packet passes off its function's attributes as its own, and a partial has few.
            function = functools.partial(wrap(handle._op))
            function.__module__ = handle._op.__module__
            _tell_torchscript(function, overload.name())
            handle._op = function


def register_fake(library: Any, name: str, fake: Function) -> None:
    """The public function reads its caller's source file, which takes as long as all else."""
    try:
        entry = torch._library.simple_registry.singleton.find(name)
        library._registration_handles.append(
            entry.fake_impl.register(fake, "opstrata", lib=library)
        )
    except (AttributeError, TypeError):
        torch.library.register_fake(name, fake, lib=library)


def redirect(stale: OpOverload, current: OpOverload) -> None:
    """Make handles to a redefined op call its successor, and not freed memory."""
    stale._op = stale.overloadpacket._op = current


def after_each_impl(listener: Callable[[str, Function, str], None]) -> None:
    """Call `listener(op's name, kernel, dispatch key)` whenever `Library.impl` registers a kernel.

    torch has no such hook, and asking it on each call would cost more than the call does.
    """
    register: Any = torch.library.Library.impl

    @functools.wraps(register)
    def impl(
        library: Any, op_name: Any, fn: Any, dispatch_key: str = "", *args: Any, **kwargs: Any
    ) -> Any:
        result = register(library, op_name, fn, dispatch_key, *args, **kwargs)
        name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
        listener(f"{library.ns}::{name}", fn, dispatch_key or library.dispatch_key)
        return result

    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]


@functools.cache
def schema_parses(text: str) -> bool:
    try:
        return _parse_schema(text).name == text.partition("(")[0]  # type: ignore[no-any-return]
    except Exception:
        return False


def release(library: torch.library.Library | None) -> None:
    """Undo a library's registrations now; without `_destroy`, collecting it does the same."""
    getattr(library, "_destroy", lambda: None)()


def forget_dispatch_cache(overload: OpOverload | None) -> None:
    """Tracing remembers which kernel each key led to, and would miss one registered later."""
    getattr(overload, "_dispatch_cache", {}).clear()


def overload_named(name: str) -> Any:
    """The handle for a name such as "aten::add.Tensor", or None."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(
        getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None
    )


def define_helper(name: str, schema: str, body: Function, fake: Function, tags: Any = ()) -> Any:
    """An op that only core's own graphs call. Another copy of core may have defined it."""
    if overload_named(name) is None:
        torch.library.define(name, schema, tags=tags)
        torch.library.impl(name, "CompositeExplicitAutograd", body)
        torch.library.register_fake(name, fake)
    return overload_named(name)
