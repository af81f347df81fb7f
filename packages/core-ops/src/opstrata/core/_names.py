"""Which names an op may have."""

import re

import torch

from opstrata.core import _torch

DEFAULT_NAMESPACE = "opstrata"


def qualified(name: str, namespace: str | None = None) -> str:
    """`namespace::name`, checked. The name may end in `.overload`."""
    identifier = r"[A-Za-z_][A-Za-z0-9_]*"
    match = isinstance(name, str) and re.fullmatch(
        rf"(?:({identifier})::)?(({identifier})(?:\.{identifier})?)", name
    )
    if not match:
        raise ValueError(f"{name!r} is not an op name; write 'name' or 'namespace::name'")
    if namespace and match[1] and namespace != match[1]:
        raise ValueError(f"{name}: target_lib has the namespace {namespace!r}; drop one of the two")
    namespace = match[1] or namespace or DEFAULT_NAMESPACE
    ops = getattr(torch.ops, namespace)
    taken = getattr(ops, match[3], None)
    if type(ops) is not type(torch.ops.aten) or not isinstance(
        taken, _torch.OpOverloadPacket | None
    ):
        raise ValueError(
            f"{namespace}::{match[2]} could never be reached, because torch uses "
            f"torch.ops.{namespace}.{match[3]} itself; choose another name"
        )
    return f"{namespace}::{match[2]}"
