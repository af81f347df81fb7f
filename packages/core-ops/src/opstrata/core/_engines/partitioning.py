"""Split Inductor's graph at chosen ops."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opstrata.core._registry.table import definitions
from opstrata.core._schema.names import DEFAULT_NAMESPACE
from opstrata.core._torch import tracing
from opstrata.core._torch.handles import OpOverload, OpOverloadPacket
from opstrata.platforms.internal import did_you_mean


def resolve_defined_ops(op_names: Iterable[str], *, strict: bool = False) -> list[OpOverload]:
    """The overloads with these names, in order.

    Args:
        op_names: Each as `ns::op` or `ns::op.overload`.
        strict: Whether a name that does not resolve is an error, and not skipped with a warning.

    Raises:
        ValueError: For such a name, with `strict`.
        TypeError: If `op_names` is one name and not a list of them.
    """
    resolved: list[OpOverload] = []
    for name in _listed(op_names):
        found = _overloads(name, strict)
        resolved += [o for o in found if "." not in o.name()] or found
    return resolved


@contextmanager
def inductor_partition_rule_context(ops: Iterable[Any] | None) -> Iterator[None]:
    """Make graphs that Inductor compiles inside the block split at these ops.

    Blocks nest, and an empty list changes nothing.

    Args:
        ops: Overloads, packets, names, `@op`s or what `register_custom_op` returns. A packet or a
            bare name stands for all its overloads. An unknown name is skipped with a warning.

    Raises:
        TypeError: If `ops` is one op and not a list of them, or holds what is no op.
    """
    names = [overload.name() for op in _listed(ops) for overload in _overloads(op, strict=False)]
    if not names:
        yield
        return
    config = tracing.inductor_config()
    merged = list(dict.fromkeys([*config.custom_should_partition_ops, *names]))
    with config.patch(custom_should_partition_ops=merged, graph_partition=True):
        yield


def _listed(ops: Any) -> list[Any]:
    if isinstance(ops, str) or callable(ops):
        raise TypeError(f"expected a list of ops; write [{ops!r}]")
    return list(ops or ())


def _overloads(op: Any, strict: bool) -> list[OpOverload]:
    if isinstance(op, str):
        op = _lookup(op, strict)
    if op is None:
        return []
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, overload) for overload in op.overloads()]
    if isinstance(op, OpOverload):
        return [op]
    for definition in list(definitions.values()):
        if vars(definition).get("function") is op:
            return [definition.define()]
    raise TypeError(f"{op!r} is not an op, an overload or the name of one")


def _lookup(name: str, strict: bool) -> OpOverload | OpOverloadPacket | None:
    spelled = name.strip().removeprefix("torch.ops.")
    if "::" not in spelled:
        dotted = "." in spelled
        spelled = spelled.replace(".", "::", 1) if dotted else f"{DEFAULT_NAMESPACE}::{spelled}"
    if (deferred := definitions.get(spelled.removesuffix(".default"))) is not None:
        deferred.define()
    namespace, _, rest = spelled.partition("::")
    found: Any = torch.ops
    for part in (namespace, *rest.split(".")):
        found = getattr(found, part, None) if part.isidentifier() else None
    if isinstance(found, OpOverload | OpOverloadPacket):
        return found
    problem = f"no op is named {name!r}.{did_you_mean(spelled, definitions)}"
    if strict:
        raise ValueError(problem)
    warnings.warn(f"{problem} It is skipped.", stacklevel=4)
    return None
