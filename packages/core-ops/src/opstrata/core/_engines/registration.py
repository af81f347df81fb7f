"""The two registration helpers that engines call today."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch

from opstrata.core._registry.table import register
from opstrata.core._schema.inference import infer
from opstrata.core._schema.names import qualified
from opstrata.core._schema.schema import Function, Schema, Spec, as_tags
from opstrata.core._schema.types import Type

P = ParamSpec("P")
R = TypeVar("R")


def direct_register_custom_op(
    op_name: str,
    op_func: Function,
    mutates_args: Iterable[str] | None = None,
    fake_impl: Function | None = None,
    target_lib: torch.library.Library | None = None,
    dispatch_key: str | None = None,
    tags: Sequence[torch.Tag] = (),
) -> None:
    """Register a function as `torch.ops.<namespace>.<op_name>`, as vLLM's helper of this name does.

    Args:
        op_name: The op's name. Its namespace is the one it has, or `target_lib`'s, or "opstrata".
        op_func: The body. Its annotations give the schema.
        mutates_args: The names of the tensors that it writes to.
        fake_impl: Returns empty tensors like the results. Tracing needs it if there are any.
        target_lib: A library whose namespace to use.
        dispatch_key: The one backend that the body serves, such as "CUDA". By default all.
        tags: As `torch.library` takes them.

    Raises:
        ValueError: If the name belongs to another body, an annotation does not suit an op, or
            `dispatch_key` is an autograd key.
        TypeError: If `op_func` or `fake_impl` is no function, or `target_lib` no library.
    """
    if target_lib is not None and not isinstance(target_lib, torch.library.Library):
        raise TypeError(
            f"{op_name}: target_lib must be a torch.library.Library, not {target_lib!r}"
        )
    name = qualified(op_name, target_lib.ns if target_lib else None)
    dispatch_key = getattr(dispatch_key, "name", dispatch_key)
    if dispatch_key in ("", "CompositeExplicitAutograd"):
        dispatch_key = None
    if dispatch_key is not None and "Autograd" in dispatch_key:
        raise ValueError(
            f"{name}: dispatch_key must name a backend such as 'CUDA', not {dispatch_key!r}; "
            "for gradients use @op or torch.library.register_autograd"
        )
    schema = infer(name, op_func, mutates_args)
    fake = _fitted(name, schema, fake_impl)
    spec = Spec(op_func, schema, fake, fake_impl, dispatch_key=dispatch_key, tags=as_tags(tags))
    register(name, spec)


@overload
def register_custom_op(
    fn: Callable[P, R],
    *,
    op_name: str | None = None,
    mutates_args: Iterable[str] | None = None,
    out_shape: int | str | None = None,
    fake_impl: Function | None = None,
    eager: bool = True,
) -> Callable[P, R]: ...
@overload
def register_custom_op(
    *,
    op_name: str | None = None,
    mutates_args: Iterable[str] | None = None,
    out_shape: int | str | None = None,
    fake_impl: Function | None = None,
    eager: bool = True,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def register_custom_op(
    fn: Function | None = None,
    *,
    op_name: str | None = None,
    mutates_args: Iterable[str] | None = None,
    out_shape: int | str | None = None,
    fake_impl: Function | None = None,
    eager: bool = True,
) -> Function:
    """Register a function as a torch op, and return a function that calls the op cheaply.

    Args:
        fn: The body, whose annotations give the schema. Without it, this is a decorator.
        op_name: By default the function's name, in the namespace "opstrata".
        mutates_args: The names of the tensors that it writes to.
        out_shape: The position or the name of the argument whose shape and dtype the result has.
        fake_impl: Describes any other results. An in-place op needs neither.
        eager: If false, torch learns of the op only at its first call.

    Raises:
        ValueError: If the name belongs to another body, or the options do not suit the function.
        TypeError: If `fn` or `fake_impl` is no function.

    Example:
        >>> @register_custom_op(op_name="engine::scale", out_shape="x")
        ... def scale(x: Tensor, factor: float) -> Tensor:
        ...     return x * factor
    """

    def decorate(function: Function) -> Function:
        if not callable(function):
            raise TypeError(f"register_custom_op takes a function; write op_name={function!r}")
        name = qualified(getattr(function, "__name__", "") if op_name is None else op_name)
        if out_shape is not None and fake_impl is not None:
            raise ValueError(f"{name}: give out_shape or fake_impl, not both")
        schema = infer(name, function, mutates_args)
        if out_shape is None:
            spec = Spec(function, schema, _fitted(name, schema, fake_impl), fake_impl)
        else:
            fake = _shaped_like(name, schema, out_shape)
            spec = Spec(function, schema, fake, out_shape, contiguous=True)
        definition = register(name, spec, eager=eager)
        return functools.update_wrapper(definition.function, function, updated=())

    return decorate if fn is None else decorate(fn)


def _shaped_like(name: str, schema: Schema, out_shape: int | str) -> Function:
    names = [parameter.name for parameter in schema.parameters]
    by_position = type(out_shape) is int and -len(names) <= out_shape < len(names)
    chosen = names[int(out_shape)] if by_position else out_shape
    tensors = [p.name for p in schema.parameters if p.type.name == "Tensor"]
    if chosen not in tensors:
        raise ValueError(
            f"{name}: out_shape={out_shape!r} is not the position or name of one of its tensor "
            f"parameters ({', '.join(tensors)})"
        )
    if schema.results != (Type("Tensor"),) or schema.returns_tuple:
        raise ValueError(f"{name}: out_shape suits an op that returns one Tensor; use fake_impl")
    position = names.index(str(chosen))

    def fake(*args: Any, **kwargs: Any) -> torch.Tensor:
        like = args[position] if position < len(args) else kwargs[str(chosen)]
        if like is None:
            raise ValueError(f"{name}: out_shape names {chosen!r}, which is None; use fake_impl")
        return like.new_empty(like.shape)  # type: ignore[no-any-return]

    return fake


def _fitted(name: str, schema: Schema, fake: Function | None) -> Function | None:
    """The fake, or for one whose parameters are not the op's, the nearest way to call it."""
    if fake is None:
        return None
    if not callable(fake):
        raise TypeError(f"{name}: fake_impl must be a function, got {fake!r}")
    try:
        own = inspect.signature(fake).parameters
    except ValueError:  # A builtin, such as torch.empty_like.
        return fake
    names = [parameter.name for parameter in schema.parameters]
    if list(own) == names or any(p.kind is p.VAR_POSITIONAL for p in own.values()):
        return fake
    warnings.warn(
        f"{name} takes ({', '.join(names)}) but its fake takes ({', '.join(own)}); make them alike",
        stacklevel=3,
    )
    by_name = all(
        p.name in names or p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in own.values()
    )
    positional = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in own.values())

    @functools.wraps(fake)
    def fitted(*args: Any, **kwargs: Any) -> Any:
        if by_name:
            return fake(**{k: v for k, v in schema.bind(args, kwargs).items() if k in own})
        return fake(*args[:positional], **{k: v for k, v in kwargs.items() if k in own})

    return fitted
