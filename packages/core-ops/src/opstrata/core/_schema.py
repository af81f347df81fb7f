"""An op's parameters and results, read from its function's annotations."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from opstrata.core import _torch
from opstrata.core._origin import innermost
from opstrata.core._spelling import did_you_mean
from opstrata.core._types import Type, resolve, schema_type

EMPTY = inspect.Parameter.empty
_ACCEPTED = "Tensor, int, float, bool, str, torch.dtype, torch.device, or a list or optional of one"


@dataclass(frozen=True)
class Parameter:
    """One parameter of an op. `default` is EMPTY if it has none."""

    name: str
    type: Type
    default: Any
    keyword_only: bool
    mutated: bool


@dataclass(frozen=True)
class Schema:
    """An op's parameters and results. `str()` spells it as torch does, less the op's name."""

    signature: inspect.Signature
    parameters: tuple[Parameter, ...]
    results: tuple[Type, ...]
    returns_tuple: bool

    @property
    def mutated(self) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in self.parameters if parameter.mutated)

    @property
    def tensors(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.type.holds_tensors)

    @property
    def required_tensors(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.type == Type("Tensor"))

    @property
    def floats(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.type.name == "float")

    def with_floats_as_tensors(self) -> "Schema":
        """With each float a tensor, and then each float again. All are positional and required."""
        parameters = []
        for parameter in self.parameters:
            type_ = parameter.type
            if type_.name == "float":
                type_ = replace(type_, name="Tensor")
            parameters.append(replace(parameter, type=type_, default=EMPTY, keyword_only=False))
        for parameter in self.floats:
            name = f"{parameter.name}_example"
            while name in self.signature.parameters:
                name += "_"
            parameters.append(Parameter(name, parameter.type, EMPTY, False, False))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(p.name, kind) for p in parameters])
        return replace(self, signature=signature, parameters=tuple(parameters))

    def bind(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """A call's arguments by name, with defaults, and each list in its annotated container."""
        given = self.signature.bind(*args, **kwargs).arguments
        return {p.name: _contained(given.get(p.name, p.default), p.type) for p in self.parameters}

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """The same, at a fraction of the cost, for a call that gives every argument."""
        return dict(zip(self.signature.parameters, args, strict=False), **kwargs)

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call `function` as the dispatcher would: by position, but for keyword-only arguments."""
        args = [arguments[p.name] for p in self.parameters if not p.keyword_only]
        kwargs = {p.name: arguments[p.name] for p in self.parameters if p.keyword_only}
        return function(*args, **kwargs)

    def __str__(self) -> str:
        positional: list[str] = []
        keyword: list[str] = []
        defaults_allowed = True
        # Backwards, because a positional default needs one on each later positional parameter.
        for index, p in reversed(list(enumerate(self.parameters))):
            alias = f"(a{index}!)" if p.mutated else ""
            text = f"{p.type.spelled(alias)} {p.name}"
            default = _spelled_default(p) if defaults_allowed else None
            defaults_allowed = default is not None or p.keyword_only
            if default is not None:
                text += f"={default}"
            if p.keyword_only:
                keyword.insert(0, text)
            else:
                positional.insert(0, text)
        results = ", ".join(result.spelled() for result in self.results)
        if self.returns_tuple and len(self.results) == 1:
            results = f"({results})"
        if keyword:
            keyword.insert(0, "*")
        return f"({', '.join(positional + keyword)}) -> ({results})"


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
    for p in signature.parameters.values():
        what = f"parameter {p.name!r}"
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise ValueError(f"{name}: {what} is variadic; name each parameter, or take a list")
        annotation = resolved(what, p.annotation)
        annotated.append(p.replace(annotation=annotation))
        types[p.name] = typed(what, annotation | None if _implicit(p, annotation) else annotation)
    mutated = _mutated(name, types, mutates_args)
    parameters = tuple(
        Parameter(
            p.name,
            types[p.name],
            _as_dispatched(p.default, types[p.name]),
            p.kind is p.KEYWORD_ONLY,
            p.name in mutated,
        )
        for p in annotated
    )

    result = resolved("the result", signature.return_annotation)
    members = typing.get_args(result)
    returns_tuple = typing.get_origin(result) is tuple and bool(members) and ... not in members
    if not returns_tuple:
        members = () if result is type(None) else (result,)
    return Schema(
        signature.replace(parameters=annotated, return_annotation=result),
        parameters,
        tuple(typed("the result", member) for member in members),
        returns_tuple,
    )


def _implicit(parameter: inspect.Parameter, annotation: Any) -> bool:
    """Whether this is `bias: Tensor = None`, which means an optional tensor."""
    return parameter.default is None and schema_type(annotation) is not None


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


def _contained(value: Any, type_: Type) -> Any:
    listed = type_.element is not None and isinstance(value, list | tuple)
    return type_.container(value) if listed else value


def _as_dispatched(default: Any, type_: Type) -> Any:
    """The dispatcher drops an argument that equals its default, so the two must be alike."""
    if type_.name == "float" and isinstance(default, int):
        return float(default)
    if type_.name == "Device" and isinstance(default, str):
        return torch.device(default)
    return default


def _spelled_default(parameter: Parameter) -> str | None:
    """None for a default that a schema cannot hold; the Python callable still supplies it."""
    value = parameter.default
    if value is EMPTY:
        return None
    if isinstance(value, str | torch.device):
        text = json.dumps(str(value), ensure_ascii=False)
    else:
        text = str(list(value) if isinstance(value, tuple) else value).removeprefix("torch.")
    trial_schema = f"a::b({parameter.type.spelled()} c={text}) -> ()"
    return text if _torch.schema_parses(trial_schema) else None
