"""Warn of the `forward_*` methods of a `CustomOp` that look like kernels but can never run."""

import inspect
import warnings
from typing import Any

from opstrata.core._registry.fingerprint import names_in
from opstrata.platforms.internal import did_you_mean

# SGLang selects these by the kernel's library, and an engine may know other hardware.
_SELECTED_ELSEWHERE = frozenset(
    """aiter aot cake cute_dsl deepgemm flashinfer flydsl helion hpu jit kda plugin rocm
    torch_compile torch_npu triton""".split()  # noqa: SIM905
)


def warn_of_unselectable_methods(cls: type, base: type) -> None:
    """`base` is `CustomOp`. A method with parameters of its own is taken for a helper."""
    selectable = [name for name in vars(base) if name.startswith("forward_")]
    methods = []
    for own_class in (each for each in cls.__mro__ if each not in base.__mro__):
        found = vars(own_class).items()
        methods += [
            (name, inspect.unwrap(each)) for name, each in found if inspect.isfunction(each)
        ]
    usual = [_parameters(method) for name, method in methods if name in selectable]
    for name in sorted(_unreached(methods, selectable)):
        is_like_a_kernel = not usual or _parameters(getattr(cls, name)) in usual
        if is_like_a_kernel or name.removeprefix("forward_") in _SELECTED_ELSEWHERE:
            warnings.warn(
                f"{cls.__name__}.{name} is never selected: CustomOp chooses among "
                f"{', '.join(selectable)}. Call it from one of those, or override dispatch_forward."
                f"{did_you_mean(name, selectable, cutoff=0.9)}",
                stacklevel=3,
            )


def _unreached(methods: list[tuple[str, Any]], selectable: list[str]) -> set[str]:
    unreached = {name for name, _ in methods if name.startswith("forward_")} - set(selectable)
    while True:
        mentioned = set()
        for name, method in methods:
            if name not in unreached and inspect.isfunction(method):
                # Its own name finds `forward_cuda = forward_triton`.
                code = method.__code__
                mentioned |= {method.__name__, *names_in(code), *map(str, code.co_consts)}
        if unreached.isdisjoint(mentioned):
            return unreached
        unreached -= mentioned


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)
