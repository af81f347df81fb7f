"""Run an `@op`'s reference in the open, where autograd, tracers and subclasses see each step."""

from typing import Any

import torch

from opstrata.core._schema.results import copied
from opstrata.core._schema.schema import Function, Spec

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


def without_autocast(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast would change a reference's results, but not a kernel's or a fake's."""
    for kind in AUTOCAST_DEVICES:
        if torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return without_autocast(function, *args, **kwargs)
    return function(*args, **kwargs)


def inlined(spec: Spec) -> Function:
    """The body, with the conversions and the copies that a call of the op would make."""
    function, contiguous = spec.function, spec.contiguous
    floats = [
        parameter.name if parameter.keyword_only else position
        for position, parameter in enumerate(spec.schema.parameters)
        if parameter.type.name == "float"
    ]

    def converted(where: int | str, value: Any) -> Any:
        # As the dispatcher would, since an int and a float promote differently.
        return float(value) if where in floats and type(value) is int else value

    def inline(*args: Any, **kwargs: Any) -> Any:
        args = tuple(converted(position, value) for position, value in enumerate(args))
        kwargs = {name: converted(name, value) for name, value in kwargs.items()}
        return copied(without_autocast(function, *args, **kwargs), contiguous)

    return inline
