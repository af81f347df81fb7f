"""Finding the `forward_*` methods of a `CustomOp` that look like kernels but can never run."""

import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any

# SGLang selects these by the kernel's library, and an engine may know other hardware.
_SELECTED_ELSEWHERE = frozenset(
    """aiter aot cake cute_dsl deepgemm flashinfer flydsl helion hpu jit kda plugin rocm
    torch_compile torch_npu triton""".split()  # noqa: SIM905
)


def unselectable_methods(classes: Collection[type], selectable: Collection[str]) -> list[str]:
    """The names of the methods that nothing selects, less those that look like helpers.

    Args:
        classes: A class and its bases, without those that opstrata and torch define.
        selectable: The names that dispatch can choose.
    """
    members: dict[str, list[Any]] = {}
    for cls in classes:
        for name, member in vars(cls).items():
            members.setdefault(name, []).append(member)
    unreached = {name for name in members if name.startswith("forward_")} - set(selectable)
    to_read = [name for name in members if name not in unreached]
    while to_read:
        for member in members[to_read.pop()]:
            reached = unreached.intersection(_names_used_by(member))
            unreached -= reached
            to_read += reached
    usual = [_parameters(members[name][0]) for name in selectable if name in members]
    return sorted(name for name in unreached if _looks_like_kernel(name, members[name][0], usual))


def _looks_like_kernel(name: str, member: Any, usual: list[list[str] | None]) -> bool:
    """Other code may call a static method, or one with parameters of its own, by its name."""
    parameters = _parameters(member)
    if parameters is None:
        return False
    if name.removeprefix("forward_") in _SELECTED_ELSEWHERE:
        return True
    if isinstance(member, staticmethod | classmethod):
        return False
    return not usual or parameters in usual


def _function_of(member: Any) -> types.FunctionType | None:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    function = inspect.unwrap(member) if callable(member) else None
    return function if isinstance(function, types.FunctionType) else None


def _parameters(member: Any) -> list[str] | None:
    """Without `self`. None for what is no method."""
    function = _function_of(member)
    if function is None or isinstance(member, property):
        return None
    names = list(inspect.signature(function).parameters)
    return names if isinstance(member, staticmethod) else names[1:]


def _names_used_by(member: Any) -> Iterator[str]:
    """Its own name, which finds `forward_cuda = forward_triton`, and those in its code."""
    function = _function_of(member)
    if function is None:
        return
    yield function.__name__
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        yield from code.co_names
        yield from (each for each in code.co_consts if isinstance(each, str))
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
