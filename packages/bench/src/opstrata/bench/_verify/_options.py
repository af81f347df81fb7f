"""Values to try for the arguments that are not tensors. The reference says which are valid."""

import re
import types
import typing
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opstrata.bench._verify._subject import Subject
from opstrata.bench._verify._tensors import Arguments, tensors_of
from opstrata.signatures import InputGenerator

NONSENSE = "no-such-choice"
# A reference may pass a string on to torch, and so never spell its choices.
_ACTIVATIONS = ("relu", "gelu", "silu", "elu", "tanh", "sigmoid", "softplus", "mish")
_TORCH_WORDS = ("none", "tanh", "mean", "sum")


def candidates(
    subject: Subject, hooks: InputGenerator, arguments: Arguments
) -> dict[str, list[Any]]:
    """For each option, the values other than the one in `arguments`."""
    declared, found = hooks.option_values(), {}
    sizes = {size for tensor in tensors_of(arguments).values() for size in tensor.shape}
    for name, parameter in subject.signature.parameters.items():
        value = arguments[name]
        if name in declared:
            values = list(declared[name])
        elif name in hooks.fixed_arguments():
            values = []
        else:
            kinds = list(_members(parameter.annotation))
            # An integer with no default may be a size, which only the generator can change.
            is_size = type(value) is int and (
                parameter.default is parameter.empty and value in sizes
            )
            values = (
                [] if is_size else [v for kind in kinds for v in _guesses(subject, kind, value)]
            )
            values += [parameter.default] * (parameter.default is not parameter.empty)
        others = [v for v in values if isinstance(value, Tensor) or v != value]
        if others:
            found[name] = list({repr(v): v for v in others}.values())
    return found


def is_free_text(subject: Subject, hooks: InputGenerator, name: str) -> bool:
    """Whether the choices of this option are guesses, which a final `else` would accept."""
    annotation = subject.signature.parameters[name].annotation
    return name not in hooks.option_values() and str in _members(annotation)


def likely_words(subject: Subject) -> list[str]:
    """What a final `else` may stand for: a word in the docstring, or an activation."""
    reference = subject.op.reference if subject.op else None
    called = getattr(getattr(reference, "__code__", None), "co_names", ())
    quoted = re.findall(r"""["']([\w-]{1,24})["']""", reference.__doc__ or "")
    return [*quoted, *(name for name in called if name in _ACTIVATIONS)]


def _members(annotation: Any) -> Iterator[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _members(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _members(member)
    else:
        yield annotation


def _guesses(subject: Subject, kind: Any, value: Any) -> list[Any]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if kind is type(None):
        return [None]
    if kind is bool:
        return [False, True]
    if kind is torch.dtype:
        wide = value is None or (value.is_floating_point and value.itemsize > 1)
        return [torch.bfloat16, torch.float16, torch.float32] * wide
    if kind is float:
        if not value:
            return [1.0, 2.5, 0.37] if value is not None else [1.5, 30.0]
        if abs(value) < 1e-3:  # An epsilon shows only when it is large.
            return [value * 128, 0.37]
        return [value * 0.37, value * 2.5, value / 16]
    if kind is int:
        if value is None:
            return [1, 3, 8, 16, 32, 128]
        return [value + 1, value * 2 or 3, value // 2, 1] if value >= 0 else [0, value - 1, 3]
    if kind is str and subject.op is not None:
        return [*_words(subject.op.reference), *_TORCH_WORDS, *likely_words(subject)]
    return []


def _words(function: Any) -> list[str]:
    """The short strings in the function, and in the tables and helpers that it names."""
    code, scope = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    pool: list[Any] = [] if code is None else [*code.co_consts, *map(scope.get, code.co_names)]
    for item in pool[:]:
        if isinstance(item, types.FunctionType) and item.__globals__ is scope:
            pool += item.__code__.co_consts
    pool += [
        m for item in pool if isinstance(item, tuple | frozenset | set | dict | list) for m in item
    ]
    return sorted({w for w in pool if isinstance(w, str) and re.fullmatch(r"[\w-]{1,24}", w)})
