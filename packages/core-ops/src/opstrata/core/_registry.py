"""The table of all ops, and what a second registration under a name does."""

from collections.abc import Callable
from functools import cache
from typing import Any

from opstrata.core import _torch
from opstrata.core._definition import Definition, definitions, lock, watchers
from opstrata.core._origin import Origin, Repeat, are_same, origin_of, place, repeat_of
from opstrata.core._spec import Spec
from opstrata.platforms import on_platform_change

__all__ = ["definitions", "forget_plans", "lock", "register", "watchers"]

_origins: dict[str, Origin] = {}


def register(name: str, spec: Spec, *, eager: bool = True) -> Definition:
    """Define an op, take its new body after a reload, or raise and leave all as it was."""
    origin = origin_of(spec.function)
    with lock:
        _listen_for_other_kernels()
        definition = definitions.get(name)
        if definition is None:
            definition = Definition(name, spec, deferred=not eager)
            if eager:
                definition.define()
            definitions[name], _origins[name] = definition, origin
            return definition
        if spec.selects != definition.spec.selects:
            raise ValueError(
                f"{name} is already registered by {place(definition.spec.function)}, and only one "
                f"of it and {place(spec.function)} is an @op; choose another name, or restart"
            )
        repeat = repeat_of(name, _origins[name], origin)
        if repeat == Repeat.RELOAD:
            definition.drop_backward()
            definition.replace(spec)
        elif repeat == Repeat.SAME and not _says_the_same(definition.spec, spec):
            definition.replace(spec)
        if repeat != Repeat.OTHER_IMPORT_PATH:
            _origins[name] = origin
        if eager:
            definition.define()
        return definition


def forget_plans() -> None:
    """After any change that may alter which kernel serves a call."""
    for definition in list(definitions.values()):
        definition.forget_plans()


def _says_the_same(old: Spec, new: Spec) -> bool:
    if old.as_torch_sees_it != new.as_torch_sees_it:
        return False
    return new.selects or are_same(old.given_fake, new.given_fake)  # An @op's fake comes later.


@cache
def _listen_for_other_kernels() -> None:
    def listener(name: str, kernel: Callable[..., Any], key: str) -> None:
        if (definition := definitions.get(name)) is not None:
            definition.note_registered_kernel(kernel, key)

    _torch.after_each_impl(listener)


on_platform_change(forget_plans)
