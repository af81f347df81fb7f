"""Name the arguments of a plain function, so that it and its reference can be called alike."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor

from opstrata.harness.errors import UsageError

Example = Sequence[Any] | Mapping[str, Any] | Tensor

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def split_example(example: Example) -> tuple[list[Any], dict[str, Any]]:
    """Its positional and its keyword arguments."""
    if isinstance(example, Mapping):
        return [], dict(example)
    if isinstance(example, Tensor):
        return [example], {}
    if not isinstance(example, Sequence) or isinstance(example, str):
        raise UsageError(
            f"example must be a tuple or a dict of one call's arguments, got {example!r:.60}"
        )
    return list(example), {}


def shared_signature(
    name: str,
    function: Callable[..., Any],
    reference: Callable[..., Any] | None,
    example: Example,
) -> Signature:
    """The example's arguments, and the options that both functions have with the same default.

    Raises:
        UsageError: If either function cannot take the example.
    """
    args, kwargs = split_example(example)
    own, theirs = signature_of(function), signature_of(reference)
    _require_takes(name, own, args, kwargs)
    if kwargs and not _takes(theirs, args, kwargs):  # It has other names, so go by position.
        for each in _positional(own):
            if each.name not in kwargs:
                break
            args.append(kwargs.pop(each.name))
    _require_takes(f"the reference of {name}", theirs, args, kwargs)

    parameters: list[Parameter] = []
    for index in range(len(args)):
        known = [*_positional(own)[index : index + 1], *_positional(theirs)[index : index + 1]]
        parameter = known[0] if known else Parameter(f"arg{index}", Parameter.POSITIONAL_ONLY)
        if any(earlier.name == parameter.name for earlier in parameters):
            parameter = parameter.replace(name=f"arg{index}")
        parameters.append(parameter.replace(kind=Parameter.POSITIONAL_OR_KEYWORD))
    for index, parameter in enumerate(parameters):
        if any(later.default is Parameter.empty for later in parameters[index:]):
            parameters[index] = parameter.replace(default=Parameter.empty)

    taken = [parameter.name for parameter in parameters]
    taken += [parameter.name for parameter in _positional(theirs)[: len(args)]]
    options = [option for option in _shared_options(own, theirs) if option not in taken]
    for keyword in dict.fromkeys([*kwargs, *options]):
        parameter = own.parameters.get(keyword) or Parameter(keyword, Parameter.KEYWORD_ONLY)
        parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return Signature(parameters)


def signature_of(function: Callable[..., Any] | None) -> Signature:
    """One that takes anything, for a builtin or for no function at all."""
    try:
        signature = inspect.signature(function)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)
    hints = {}
    with contextlib.suppress(Exception):  # An annotation may name what only a type checker sees.
        hints = typing.get_type_hints(function)
    return Signature(
        [
            parameter.replace(annotation=hints.get(parameter.name, parameter.annotation))
            for parameter in signature.parameters.values()
        ]
    )


def _positional(signature: Signature) -> list[Parameter]:
    return [each for each in signature.parameters.values() if each.kind in _POSITIONAL]


def _shared_options(own: Signature, theirs: Signature) -> list[str]:
    options = []
    for name, parameter in own.parameters.items():
        other = theirs.parameters.get(name)
        if other is None or Parameter.POSITIONAL_ONLY in (parameter.kind, other.kind):
            continue
        if parameter.default is Parameter.empty or isinstance(parameter.default, Tensor):
            continue
        if repr(parameter.default) == repr(other.default):
            options.append(name)
    return options


def _takes(signature: Signature, args: list[Any], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _require_takes(
    what: str, signature: Signature, args: list[Any], kwargs: dict[str, Any]
) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise UsageError(f"{what} takes ({names}), and not the example: {error}") from None
