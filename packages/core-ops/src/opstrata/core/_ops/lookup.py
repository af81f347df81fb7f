"""Find `@op`s by name, and the settings that apply to several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opstrata.core._ops.op import Op, ops_by_name
from opstrata.core._registry.table import definitions
from opstrata.core._schema.names import DEFAULT_NAMESPACE
from opstrata.core._selection.overrides import set_profile
from opstrata.core._selection.plugins import load_plugins
from opstrata.core._selection.profile import read_profile
from opstrata.platforms.internal import did_you_mean


def get_op(name: str) -> Op[..., Any]:
    """Look up an `@op` by its name.

    Args:
        name: As in "acme::swish". The namespace "opstrata" may be left out.

    Raises:
        KeyError: If there is none. It suggests the nearest name.
    """
    load_plugins()
    found: Op[..., Any] | None = ops_by_name.get(name) or ops_by_name.get(
        f"{DEFAULT_NAMESPACE}::{name}"
    )
    if found is None:
        raise KeyError(f"no @op is named {name!r}.{did_you_mean(name, ops_by_name)}")
    return found


def registered_ops() -> list[Op[..., Any]]:
    """Every `@op`, in the order of registration."""
    load_plugins()
    return list(ops_by_name.values())


@contextmanager
def inline_references(*ops: Op[..., Any] | str) -> Iterator[None]:
    """Within the block, make ops trace as their reference, so that they can fuse.

    It is process-wide, and eager calls still run kernels. `OPSTRATA_INLINE` (op names, or `all`)
    does the same for a whole program.

    Args:
        *ops: `@op`s or their names. With none, all that are registered.

    Raises:
        KeyError: If a name is no `@op`'s.
    """
    chosen = [o if isinstance(o, Op) else get_op(o) for o in ops] or registered_ops()
    callers = [definitions[each.name].caller for each in chosen]
    before = [(caller, caller.is_inlined) for caller in callers]
    for caller in callers:
        caller.is_inlined = True
    try:
        yield
    finally:
        for caller, was_inlined in before:
            caller.is_inlined = was_inlined


def load_profile(path: str | os.PathLike[str] | None) -> None:
    """Select the winners that `opstrata tune` measured.

    A profile from other hardware, or one that names a missing kernel, warns once.

    Args:
        path: The profile, or None to return to the defaults.

    Raises:
        ValueError: If it is damaged or of a newer format. Nothing changes then.
        OSError: If it cannot be read.
    """
    profile = None if path is None else read_profile(path)
    if profile is not None:
        load_plugins()
        for rule in profile.rules:
            if rule.op in ops_by_name:
                profile.kernel_exists(rule, ops_by_name[rule.op].kernels)
    set_profile(profile)
