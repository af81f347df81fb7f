"""Which names an op may have."""

import re

import torch

from opstrata.core import _torch

DEFAULT_NAMESPACE = "opstrata"


def qualified(name: str, namespace: str | None = None) -> str:
    """`namespace::name`, checked. The name may end in `.overload`."""
    identifier = r"[A-Za-z_][A-Za-z0-9_]*"
    pattern = rf"(?:({identifier})::)?(({identifier})(?:\.{identifier})?)"
    match = re.fullmatch(pattern, name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(f"{name!r} is not an op name; write 'name' or 'namespace::name'")
    own_namespace, with_overload, packet = match.groups()
    if namespace and own_namespace and namespace != own_namespace:
        raise ValueError(f"{name}: target_lib has the namespace {namespace!r}; drop one of the two")
    namespace = own_namespace or namespace or DEFAULT_NAMESPACE
    ops = getattr(torch.ops, namespace)
    is_namespace = type(ops) is type(torch.ops.aten)
    is_op_or_free = isinstance(getattr(ops, packet, None), _torch.OpOverloadPacket | None)
    if not (is_namespace and is_op_or_free):
        raise ValueError(
            f"{namespace}::{with_overload} could never be reached, because torch uses "
            f"torch.ops.{namespace}.{packet} itself; choose another name"
        )
    return f"{namespace}::{with_overload}"
