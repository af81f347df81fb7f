"""Values to try for the arguments that are not tensors. The reference says which are valid."""

import inspect
import math
import re
import types
import typing
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opstrata.harness.nesting import Arguments, tensors_of
from opstrata.harness.tensors import fingerprint
from opstrata.signatures import InputGenerator
from opstrata.verify._oracle.accidents import Accidents, watched_results
from opstrata.verify._signature import signature_of
from opstrata.verify._subject import Subject

NONSENSE = "no-such-choice"
# A reference may pass a string on to torch, and so never spell its choices.
_ACTIVATIONS = ("relu", "gelu", "silu", "elu", "tanh", "sigmoid", "softplus", "mish")
_TORCH_WORDS = ("none", "tanh", "mean", "sum")
_LARGEST_EPSILON = 1e-3
LAUNCH_SETTING = re.compile("block|chunk|tile|split|warps|stages", re.IGNORECASE)
_WORD = r"[\w-]{1,24}"


def candidates(
    subject: Subject, generator: InputGenerator, arguments: Arguments
) -> dict[str, list[Any]]:
    """For each option, the values other than the one in `arguments`."""
    declared, found = generator.option_values(), {}
    sizes = {size for tensor in tensors_of(arguments).values() for size in tensor.shape}
    for name, parameter in subject.signature.parameters.items():
        value = arguments[name]
        if name in declared:
            values = list(declared[name])
        elif type(value) is int and value in sizes and _may_be_less(subject, arguments, name):
            values = [value // 2, value // 4]  # It is a whole size only in this call.
        elif name in generator.fixed_arguments():
            continue
        elif parameter.default is parameter.empty and type(value) is int and value in sizes:
            continue  # It may be a size, which only the generator can change.
        else:
            values = [
                v for kind in _types(parameter, value) for v in _guesses(subject, kind, value)
            ]
            is_optional = None in values or parameter.default is None
            if type(value) is float and abs(value) >= _LARGEST_EPSILON and not is_optional:
                values.insert(2, 0.0)  # In an optional number a kernel may take 0 for None.
            if parameter.default is not parameter.empty:
                values.append(parameter.default)
        others = [each for each in values if isinstance(value, Tensor) or each != value]
        if others:
            found[name] = list({repr(each): each for each in others}.values())
    return found


def _may_be_less(subject: Subject, arguments: Arguments, name: str) -> bool:
    """For an int argument that equals a size: whether the reference takes a smaller one on purpose.

    It does if it cuts a tensor there, as a head to rotate, or asserts only that it is no larger.
    """
    if subject.op is not None:  # Its generator says which are sizes.
        return False
    half, accidents = arguments[name] // 2, Accidents()
    usual = watched_results(subject, arguments)
    less = watched_results(subject, {**arguments, name: half}, accidents)
    if usual is None or less is None or fingerprint(usual) != fingerprint(less):
        return False
    try:
        subject.reference_results({**arguments, name: arguments[name] + 1})
    except Exception as error:
        if isinstance(error, AssertionError | ValueError):
            return True
    return half in accidents.cuts


def is_launch_setting(name: str, arguments: Arguments) -> bool:
    """Whether it only says how the work is cut up, so that no result may depend on it.

    One that is a size, or the ratio of two, may say how the data are, as a page's size does.
    """
    value = arguments[name]
    if type(value) is not int or value < 1 or not LAUNCH_SETTING.search(name):
        return False
    sizes = {size for tensor in tensors_of(arguments).values() for size in tensor.shape}
    counts_of_blocks = {math.ceil(size / value) for size in sizes if size > value > 1}
    return value == 1 or (value not in sizes and sizes.isdisjoint(counts_of_blocks))


def optional_tensors(subject: Subject) -> list[str]:
    """The parameters that may take a tensor, as far as their annotations say."""
    parameters = dict(subject.signature.parameters)
    if subject.function is not None:  # It may have some that its reference lacks.
        own = signature_of(subject.function).parameters
        parameters = {n: each for n, each in own.items() if each.default is None} | parameters
    return [
        name
        for name, each in parameters.items()
        if each.annotation is each.empty or "Tensor" in str(each.annotation)
    ]


def is_free_text(subject: Subject, generator: InputGenerator, name: str, value: Any) -> bool:
    """Whether the choices of this option are guesses, which a final `else` would accept."""
    parameter = subject.signature.parameters[name]
    return name not in generator.option_values() and str in _types(parameter, value)


def likely_words(subject: Subject) -> list[str]:
    """What a final `else` may stand for: a word in the docstring, or an activation."""
    called = getattr(getattr(subject.reference, "__code__", None), "co_names", ())
    quoted = re.findall(rf"""["']({_WORD})["']""", subject.reference.__doc__ or "")
    return [*quoted, *(name for name in called if name in _ACTIVATIONS)]


def _types(parameter: inspect.Parameter, value: Any) -> list[Any]:
    """Those of its annotation, or where that says nothing, the type of the value."""
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return [type(value)]
    return list(_members(parameter.annotation))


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
    if kind is str:
        return [*_words(subject.reference), *_TORCH_WORDS, *likely_words(subject)]
    if kind is torch.dtype and isinstance(value, torch.dtype | None):
        if value is None or (value.is_floating_point and value.itemsize > 1):
            return [torch.bfloat16, torch.float16, torch.float32]
    if kind is float and isinstance(value, int | float | None):
        return _floats_near(value)
    if kind is int and isinstance(value, int | None):
        return _integers_near(value)
    return []


def _floats_near(value: float | None) -> list[float]:
    if value is None:
        return [1.5, 30.0]
    if value == 0:
        return [1.0, 2.5, 0.37]
    if abs(value) < _LARGEST_EPSILON:  # An epsilon shows only when it is large.
        return [value * 128, 0.37]
    return [value * 0.37, value * 2.5, value / 16]


def _integers_near(value: int | None) -> list[int]:
    if value is None:
        return [1, 3, 8, 16, 32, 128]
    if value < 0:
        return [0, value - 1, 3]
    return [value + 1, value // 2, 1, value * 2 or 3]


def _words(function: Any) -> list[str]:
    """The short strings in the function, and in the tables and helpers that it names."""
    code, scope = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    if code is None:
        return []
    pool: list[Any] = [*code.co_consts, *map(scope.get, code.co_names)]
    for item in list(pool):
        if isinstance(item, types.FunctionType) and item.__globals__ is scope:
            pool += item.__code__.co_consts
    for item in list(pool):
        if isinstance(item, tuple | frozenset | set | dict | list):
            pool += item
    return sorted({word for word in pool if isinstance(word, str) and re.fullmatch(_WORD, word)})
