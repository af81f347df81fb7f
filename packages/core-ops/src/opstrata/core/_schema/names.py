"""Which names an op may have."""

import re
import warnings
from collections.abc import Collection, Iterable

import torch

from opstrata.core._torch.handles import OpOverloadPacket
from opstrata.platforms.internal import did_you_mean

DEFAULT_NAMESPACE = "opstrata"
_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME = re.compile(rf"(?:({_IDENTIFIER})::)?(({_IDENTIFIER})(?:\.{_IDENTIFIER})?)")


def qualified(name: str, namespace: str | None = None) -> str:
    """`namespace::name`, checked. The name may end in `.overload`."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(f"{name!r} is not an op name; write 'name' or 'namespace::name'")
    own_namespace, with_overload, packet = match.groups()
    if namespace and own_namespace and namespace != own_namespace:
        raise ValueError(f"{name}: target_lib has the namespace {namespace!r}; drop one of the two")
    namespace = own_namespace or namespace or DEFAULT_NAMESPACE
    ops = getattr(torch.ops, namespace)
    own = vars(ops).get(packet, getattr(type(ops), packet, None))  # Asking torch for an op is slow.
    if type(ops) is not type(torch.ops.aten) or not isinstance(own, OpOverloadPacket | None):
        raise ValueError(
            f"{namespace}::{with_overload} could never be reached, because torch uses "
            f"torch.ops.{namespace}.{packet} itself; choose another name"
        )
    return f"{namespace}::{with_overload}"


def warn_of_typos(setting: str, names: Iterable[str], known: Collection[str]) -> None:
    """Warn of each near miss. Any other unknown name may simply be registered later."""
    for name in names:
        if name not in known and (suggestion := did_you_mean(name, known, cutoff=0.85)):
            warnings.warn(
                f"{setting} names {name!r}, which is not registered.{suggestion}", stacklevel=1
            )
