"""The table of all ops, and what a second registration under a name does."""

import warnings
from functools import cache
from typing import Any

import torch

from opstrata.core._registry.autograd import lock
from opstrata.core._registry.definition import Definition
from opstrata.core._registry.fingerprint import fingerprint
from opstrata.core._registry.no_backward import define_no_backward
from opstrata.core._registry.origin import Origin, Repeat, are_same, origin_of, place, repeat_of
from opstrata.core._schema.schema import Function, Spec
from opstrata.core._torch.handles import after_each_impl, define_helper
from opstrata.platforms import on_platform_change

__all__ = ["definitions", "forget_plans", "lock", "register"]

definitions: dict[str, Definition] = {}
_origins: dict[str, Origin] = {}


def register(name: str, spec: Spec, *, eager: bool = True) -> Definition:
    """Define an op, take its new body after a reload, or raise and leave all as it was."""
    if not spec.schema.results and not spec.schema.mutated:
        warnings.warn(
            f"{name} returns nothing and mutates nothing, so torch.compile may drop its calls; "
            "list the tensors that it writes in mutates_args",
            stacklevel=3,
        )
    origin = origin_of(spec.function)
    with lock:
        _prepare_torch()
        definition = definitions.get(name)
        if definition is None:
            definition = Definition(name, spec, _describe_ops)
        elif _register_again(definition, spec, origin) == Repeat.OTHER_IMPORT_PATH:
            origin = _origins[name]
        if eager:
            definition.define()
        definitions[name], _origins[name] = definition, origin
        return definition


def forget_plans() -> None:
    """After any change that may alter which kernel serves a call."""
    for definition in list(definitions.values()):
        definition.forget_plans()


def _register_again(definition: Definition, spec: Spec, origin: Origin) -> Repeat:
    name, old = definition.name, definition.spec
    if spec.selects != old.selects:
        raise ValueError(
            f"{name} is already registered by {place(old.function)}, and only one "
            f"of it and {place(spec.function)} is an @op; choose another name, or restart"
        )
    repeat = repeat_of(name, _origins[name], origin)
    if repeat == Repeat.RELOAD:
        if definition.autograd.backward is not None:
            definition.autograd.remove()
            definition.autograd.install()
        definition.replace(spec)
    elif repeat == Repeat.SAME and not _says_the_same(old, spec):
        definition.replace(spec)
    return repeat


def _says_the_same(old: Spec, new: Spec) -> bool:
    if old.as_torch_sees_it != new.as_torch_sees_it:
        return False
    return new.selects or are_same(old.given_fake, new.given_fake)  # An @op's fake comes later.


def _describe_ops() -> str:
    """A digest of all that a compiled graph may have taken from any op."""
    parts: list[Any] = []
    for name, definition in sorted(definitions.copy().items()):
        spec = definition.spec
        parts += [name, str(spec.as_torch_sees_it), spec.fake, definition.autograd.backward]
        parts.append(spec.function if spec.selects else None)
    return fingerprint(parts)


@cache
def _prepare_torch() -> None:
    def listener(name: str, kernel: Function, key: str) -> None:
        if (definition := definitions.get(name)) is not None:
            definition.note_registered_kernel(kernel, key)

    # A saved graph may call these two before anything is traced. `removed_copies` uses the second.
    define_no_backward()
    define_helper("opstrata_core::copy", "(Tensor x) -> Tensor", torch.clone, torch.empty_like)
    after_each_impl(listener)


on_platform_change(forget_plans)
