"""From a Python annotation to the type that a torch schema gives it."""

import collections.abc
import inspect
import numbers
import types
import typing
from collections import ChainMap
from dataclasses import dataclass, replace
from typing import Any

import torch

_NAMES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    numbers.Number: "Scalar",
    torch.SymBool: "bool",
    torch.SymInt: "SymInt",
    torch.SymFloat: "float",
    torch.dtype: "ScalarType",
    torch.device: "Device",
    torch.layout: "Layout",
    torch.memory_format: "MemoryFormat",
}
# Lets a string annotation resolve when its import sits under `if TYPE_CHECKING` or in a function.
_USUAL_NAMES = {
    **vars(typing),
    **{"torch": torch, "nn": torch.nn, "Tensor": torch.Tensor, "Parameter": torch.nn.Parameter},
}


@dataclass(frozen=True)
class Type:
    """A schema type: `name`, or a list of `element` that the body wants as a `container`.

    `own_class` is the class of an object that torch passes on untouched.
    """

    name: str = ""
    element: "Type | None" = None
    container: type = list
    optional: bool = False
    own_class: type | None = None

    def spelled(self, alias: str = "") -> str:
        text = self.name + alias if self.element is None else self.element.spelled(alias) + "[]"
        return f"{text}?" if self.optional else text

    @property
    def holds_tensors(self) -> bool:
        return self.name == "Tensor" if self.element is None else self.element.holds_tensors


def resolve(annotation: Any, scope: dict[str, Any]) -> Any:
    """The annotation with strings evaluated and `Annotated` removed, at any depth."""
    if inspect.isclass(annotation) and typing.get_origin(annotation) is None:
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, {}, ChainMap(scope, _USUAL_NAMES))["value"]


def schema_type(annotation: Any) -> Type | None:
    """None when no schema can express the annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _either(arguments)
    if origin is typing.Literal:
        return _either([type(value) for value in arguments])
    if origin in (list, tuple, collections.abc.Sequence):
        members = [member for member in arguments if member is not Ellipsis]
        element = _either(members) if members else None
        if element is None:
            return None
        return Type(element=element, container=tuple if origin is tuple else list)
    if annotation is torch.Size:
        return Type(element=Type("SymInt"), container=torch.Size)
    if isinstance(annotation, type):
        legacy = isinstance(annotation, type(torch.FloatTensor))
        if origin is None and (legacy or issubclass(annotation, torch.Tensor)):
            return Type("Tensor")
        if annotation in _NAMES:
            return Type(_NAMES[annotation])
    for wrapped in ("__supertype__", "__value__"):  # NewType, and the `type` statement
        if hasattr(annotation, wrapped):
            return schema_type(resolve(getattr(annotation, wrapped), {}))
    return _as_torch_infers(annotation)


def _either(members: typing.Sequence[Any]) -> Type | None:
    found = [schema_type(member) for member in members if member is not type(None)]
    known = [member for member in found if member is not None]
    if not known or len(known) < len(found):
        return None
    optional = len(found) < len(members) or any(member.optional for member in known)
    spellings = {replace(member, optional=False).spelled() for member in known}
    if len(spellings) == 1:
        return replace(known[0], optional=optional)
    if spellings <= {"bool", "SymInt", "float", "Scalar"}:
        return Type("Scalar", optional=optional)
    if "Device" in spellings and spellings <= {"Device", "str", "SymInt"}:
        return Type("Device", optional=optional)
    return None


def _as_torch_infers(annotation: Any) -> Type | None:
    """Covers what only torch knows, such as classes registered as opaque types."""

    def probe(value: Any) -> None: ...

    probe.__annotations__ = {"value": annotation, "return": None}
    try:
        text = torch.library.infer_schema(probe, mutates_args=())
    except (ValueError, TypeError):
        return None
    is_own_class = isinstance(annotation, type) and annotation.__module__ != "torch"
    return Type(text[1 : text.index(" value)")], own_class=annotation if is_own_class else None)
