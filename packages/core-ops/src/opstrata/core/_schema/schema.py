"""What an op's author gave: its parameters and results, and the spec around them."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from opstrata.core._schema.types import Type
from opstrata.core._torch.handles import schema_parses

Function = Callable[..., Any]
EMPTY = inspect.Parameter.empty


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

    @cached_property
    def mutated(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.parameters if each.mutated)

    @cached_property
    def tensors(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.type.holds_tensors)

    @cached_property
    def floats(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.type.name == "float")

    @cached_property
    def lists(self) -> tuple[Parameter, ...]:
        return tuple(each for each in self.parameters if each.type.element is not None)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in self.parameters}

    def bind(self, args: Any, kwargs: Any) -> dict[str, Any]:
        """A call's arguments by name, with defaults, and each list in its annotated container.

        The call must fit, as any does that comes from the dispatcher.
        """
        arguments = self._defaults | kwargs
        arguments.update(zip(self._defaults, args, strict=False))
        for each in self.lists:
            if isinstance(arguments[each.name], (list, tuple)):
                arguments[each.name] = each.type.container(arguments[each.name])
        return arguments  # type: ignore[no-any-return]

    def apply(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call `function` as the dispatcher would: by position, but for keyword-only arguments."""
        args, kwargs = [], {}
        for each in self.parameters:
            if each.keyword_only:
                kwargs[each.name] = arguments[each.name]
            else:
                args.append(arguments[each.name])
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
    return text if schema_parses(trial_schema) else None


@dataclass(frozen=True)
class Spec:
    """All that one registration says of an op.

    Attributes:
        function: The body, which for an `@op` is the reference.
        schema: Its parameters and results.
        fake: Describes the results without computing them. It takes the op's own arguments.
        given_fake: What the author wrote for that: a function, an `out_shape`, or None.
        contiguous: Whether the fake promises contiguous results.
        selects: True for an `@op`, which has kernels. Any other op is called opaque.
        dispatch_key: The one backend that the body serves, or None for all.
        tags: As torch takes them.
    """

    function: Function
    schema: Schema
    fake: Function | None
    given_fake: object = None
    contiguous: bool = False
    selects: bool = False
    dispatch_key: str | None = None
    tags: tuple[torch.Tag, ...] = ()

    @property
    def as_torch_sees_it(self) -> tuple[Any, ...]:
        """If this changes, the op must be defined anew."""
        return str(self.schema), self.dispatch_key, self.tags, self.selects


def as_tags(tags: torch.Tag | Sequence[torch.Tag] | None) -> tuple[torch.Tag, ...]:
    return (tags,) if isinstance(tags, torch.Tag) else tuple(tags or ())
