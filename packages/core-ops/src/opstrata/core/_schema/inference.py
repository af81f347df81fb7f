"""Read an op's schema from its function's annotations."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from opstrata.core._schema.schema import EMPTY, Parameter, Schema
from opstrata.core._schema.types import Type, resolve, schema_type
from opstrata.platforms.internal import did_you_mean

_ACCEPTED = "Tensor, int, float, bool, str, torch.dtype, torch.device, or a list or optional of one"


def infer(name: str, function: Callable[..., Any], mutates_args: Iterable[str] | None) -> Schema:
    """The schema that the function's annotations describe.

    Raises ValueError, naming the op and the parameter, for what a schema cannot express.
    """
    if not callable(function):
        raise TypeError(f"{name}: the op's body must be a function, got {function!r}")
    signature = inspect.signature(function)
    scope = getattr(innermost(function), "__globals__", {})

    def resolved(what: str, annotation: Any) -> Any:
        if annotation is EMPTY:
            raise ValueError(f"{name}: {what} has no type annotation; add one")
        try:
            return resolve(annotation, scope)
        except Exception as error:
            raise ValueError(
                f"{name}: the annotation {annotation!r} of {what} does not resolve ({error}); "
                "define its names at the top level of the module"
            ) from None

    def typed(what: str, annotation: Any) -> Type:
        found = schema_type(annotation)
        if found is None:
            shown = inspect.formatannotation(annotation)
            raise ValueError(f"{name}: {what} is a {shown}, which no op can have; use {_ACCEPTED}")
        return found

    annotated, types = [], {}
    for each in signature.parameters.values():
        what = f"parameter {each.name!r}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ValueError(f"{name}: {what} is variadic; name each parameter, or take a list")
        annotation = resolved(what, each.annotation)
        annotated.append(
            each if annotation is each.annotation else each.replace(annotation=annotation)
        )
        types[each.name] = typed(what, annotation)
        if each.default is None:  # As in `bias: Tensor = None`.
            types[each.name] = replace(types[each.name], optional=True)
    mutated = _mutated(name, types, mutates_args)
    parameters = []
    for each in annotated:
        type_, keyword_only = types[each.name], each.kind is each.KEYWORD_ONLY
        default = _as_dispatched(each.default, type_)
        parameters.append(Parameter(each.name, type_, default, keyword_only, each.name in mutated))

    result = resolved("the result", signature.return_annotation)
    members = typing.get_args(result)
    returns_tuple = typing.get_origin(result) is tuple and bool(members) and ... not in members
    if not returns_tuple:
        members = () if result is type(None) else (result,)
    return Schema(
        signature.replace(parameters=annotated, return_annotation=result),
        tuple(parameters),
        tuple(typed("the result", member) for member in members),
        returns_tuple,
    )


def _mutated(name: str, types: dict[str, Type], mutates_args: Iterable[str] | None) -> list[str]:
    tensors = [parameter for parameter, type_ in types.items() if type_.holds_tensors]
    if isinstance(mutates_args, str):
        mutates_args = tensors if mutates_args == "unknown" else [mutates_args]
    mutated = list(mutates_args or ())
    for parameter in mutated:
        if parameter not in tensors:
            raise ValueError(
                f"{name}: mutates_args names {parameter!r}, which is not one of its tensor "
                f"parameters ({', '.join(tensors)}).{did_you_mean(str(parameter), tensors)}"
            )
    return mutated


def _as_dispatched(default: Any, type_: Type) -> Any:
    """The dispatcher drops an argument that equals its default, so the two must be alike."""
    if type_.name == "float" and isinstance(default, int):
        return float(default)
    if type_.name == "Device" and isinstance(default, str):
        return torch.device(default)
    return default


def innermost(function: Callable[..., Any]) -> Any:
    """What the author wrote, under any decorators and partials."""
    if isinstance(function, type):
        return function
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return innermost(function.func)
    return function if hasattr(function, "__qualname__") else type(function).__call__
