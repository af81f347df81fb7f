"""Process-wide overrides of selection: the environment, and the loaded profile."""

import os
from collections.abc import Callable

from opstrata.core._registry.table import definitions, forget_plans
from opstrata.core._schema.names import DEFAULT_NAMESPACE, warn_of_typos
from opstrata.core._selection.profile import Profile, read_profile

KERNELS_VARIABLE = "OPSTRATA_KERNELS"

_profiles: list[Profile | None] = []  # Empty until a profile is loaded or first wanted.
profile_listeners: list[Callable[[], object]] = [forget_plans]


def names_in(variable: str) -> list[str]:
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def forced_by_environment(op_name: str) -> str | None:
    forced = {}
    for item in names_in(KERNELS_VARIABLE):
        name, _, kernel = (part.strip() for part in item.partition("="))
        if not name or not kernel:
            raise ValueError(f"{KERNELS_VARIABLE}: write {item!r} as namespace::op=kernel")
        forced[name if "::" in name else f"{DEFAULT_NAMESPACE}::{name}"] = kernel
    warn_of_typos(KERNELS_VARIABLE, forced, list(definitions))
    return forced.get(op_name)


def active_profile() -> Profile | None:
    if not _profiles:
        path = os.environ.get("OPSTRATA_PROFILE")
        _profiles[:] = [read_profile(path) if path else None]
    return _profiles[0]


def set_profile(profile: Profile | None) -> None:
    _profiles[:] = [profile]
    for listener in profile_listeners:
        listener()
