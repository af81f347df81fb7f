"""Hold the functions that are registered for an op to the op's parameters."""

import inspect

from opstrata.core._registry.origin import place
from opstrata.core._schema.schema import Function, Schema


def bare(signature: inspect.Signature) -> inspect.Signature:
    """Without annotations."""
    return inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])


def require_same_parameters(what: str, function: Function, schema: Schema) -> None:
    if not callable(function):
        raise TypeError(f"{what} must be a function, got {function!r}")
    found, wanted = bare(inspect.signature(function)), bare(schema.signature)
    # The op fills in defaults, so a kernel may leave them out, but not contradict them.
    filled = []
    for parameter in found.parameters.values():
        default = parameter.default
        if default is parameter.empty and parameter.name in wanted.parameters:
            default = wanted.parameters[parameter.name].default
        filled.append(parameter.replace(default=default))
    if filled != list(wanted.parameters.values()):
        raise ValueError(f"{what}, {place(function)}, takes {found} but must take {wanted}")


def require_callable_as_op(what: str, function: Function, schema: Schema) -> None:
    try:
        schema.apply(inspect.signature(function).bind, schema.signature.parameters)
    except TypeError as error:
        raise ValueError(f"{what} must take {bare(schema.signature)}: {error}") from None
    except ValueError:  # A builtin has no signature to check.
        return
