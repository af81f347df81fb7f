"""Make a @triton.jit function a Python one that means what the compiler takes it to mean."""

import ast
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from opstrata.bench._triton import _meter, _reductions
from opstrata.bench._triton._builder import Builder, holding, numbers, numpy_dtype
from opstrata.bench._triton._libdevice import twin
from opstrata.bench._triton._patching import Patch, patched
from opstrata.bench._triton._records import KernelFault

# A loop over small tensors may overrun its budget this many times, to show that it never ends.
_PATIENCE = 100
_semantic = stock.interpreter_semantic
_translated: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@contextmanager
def language(**state: Any) -> Iterator[Any]:
    """Within the block, `triton.language` computes at once. Yields the builder, given `state`."""
    builder = stock.interpreter_builder
    patches = [*_patches(), *((builder, name, value) for name, value in state.items())]
    with patched(patches), np.errstate(all="ignore"):
        yield builder


def scalar(value: float, type_: Any) -> Any:
    return tl.tensor(holding(np.array([value]), type_), type_)


def as_jit(function: Any) -> Any:
    """Under TRITON_INTERPRET, `triton.jit` makes functions for the stock interpreter instead."""
    return function if isinstance(function, JITFunction) else _jit(function.fn)


_jit = functools.cache(JITFunction)


def translated(function: Any) -> Callable[..., Any]:
    """Unlike the stock rewriter, this sees closures and leaves the module's globals alone."""
    if function.fn not in _translated:
        function = as_jit(function)
        tree = _Rewriter().visit(function.parse())
        definition = tree.body[0]
        definition.returns = None
        for argument in (*definition.args.args, *definition.args.kwonlyargs):
            argument.annotation = None
        ast.increment_lineno(ast.fix_missing_locations(tree), _first_line(function) - 1)
        scope = {name: _usable(value) for name, value in function.get_capture_scope().items()}
        scope = {**vars(stock), **_BUILTINS, **scope}
        exec(compile(tree, function.fn.__code__.co_filename, "exec"), scope, made := {})  # type: ignore[var-annotated]
        _translated[function.fn] = made[definition.name]
    return _translated[function.fn]  # type: ignore[no-any-return]


def is_kernel_frame(frame: types.FrameType) -> bool:
    scope = frame.f_globals
    return "_both" in scope and not scope["__name__"].startswith(("triton.", __name__))


def _first_line(function: Any) -> int:
    decorators = next(i for i, text in enumerate(function.raw_src) if text.lstrip()[:4] == "def ")
    return int(function.starting_line_number) + decorators


def _usable(value: Any) -> Any:
    """A function that was imported by name is out of the reach of the patches to its module."""
    if isinstance(value, types.FunctionType):
        if value.__module__.endswith(".libdevice"):
            return twin(value.__name__)
        if tl.core.is_builtin(value) and value.__module__.startswith("triton."):
            patch = getattr(tl, value.__name__, value)
            return functools.partial(value, _semantic=_semantic) if patch is value else patch
    return value


class _Rewriter(stock.ASTTransformer):  # type: ignore[misc]
    """Python cannot overload `and`, `or` and `not`, which Triton applies to each element."""

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.value = _call("_assigned", self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, self.visit(value)) for value in node.values]
        return _call("_both", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _call("_negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_While(self, node: ast.While) -> Any:
        self.generic_visit(node)
        stop = ast.If(node.test, [ast.Pass()], [ast.Break()])
        loop = ast.For(ast.Name("_turn", ast.Store()), _call("_turns"), [stop, *node.body], [])
        return ast.copy_location(loop, node)


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _assigned(value: Any) -> Any:
    plain = value.value if isinstance(value, tl.constexpr) else value
    return _semantic.to_tensor(plain) if isinstance(plain, int | float) else value


def _both(conjunction: bool, *operands: Callable[[], Any]) -> Any:
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) != conjunction:
            return value
    join = _semantic.logical_and if conjunction else _semantic.logical_or
    return functools.reduce(join, tensors) if tensors else value


def _negated(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _turns() -> Iterator[int]:
    """A loop that works through its tensors needs no more turns than they have elements."""
    builder = stock.interpreter_builder
    most = 500 + builder.memory.largest()
    for turn in range(most):
        yield turn
        builder.check_budget(_PATIENCE if most < 10_000 else 1)
    raise KernelFault("hang", f"a while loop is still running after {most} turns")


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """The index is a tensor of the bounds' type, so that it overflows where a GPU's would."""
    given = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [_semantic.to_tensor(bound) for bound in (*given, 1 if step is None else step)]
    type_ = functools.reduce(_semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    indices = range(*bounds)
    return (
        scalar(index, type_) for index in stock.interpreter_builder.paced(indices, len(indices))
    )


def _extreme(python: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any, **options: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(functools.partial(getattr(tl, name), **options), values)
        return python(*values)

    return extreme


def _truth(tensor: Any) -> bool:
    if sys._getframe(1).f_globals["__name__"] == "triton.language.semantic":
        return True  # It writes `if other` for `if other is not None`.
    if tensor.handle.data.size != 1:
        raise _reductions.NotScalar("the condition of an if or a while must be a scalar")
    return bool(numbers(tensor.handle).item())


def _index(tensor: Any) -> int:
    return int(tensor.handle.data.item())


def _itself(type_: Any, builder: Any) -> Any:
    return type_


def _called(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return translated(function)(*args, **kwargs)


def _bound(function: Any, tensor: Any, owner: Any = None) -> Any:
    """So that `x.sum()` passes x."""
    return types.MethodType(function, tensor) if isinstance(tensor, tl.tensor) else function


def _multiple_of(input: Any, values: Any) -> Any:
    """The compiler vectorises on this promise, so a false one corrupts only on a GPU."""
    promised = values if isinstance(values, list | tuple | tl.tuple) else [values]
    divisor = min(map(operator.index, promised))
    if isinstance(input, tl.tensor) and int(input.handle.data.flat[0]) % (divisor & -divisor):
        raise KernelFault("misaligned", f"tl.multiple_of promises {divisor}, which is not so")
    return input


_BUILTINS = {
    **{f.__name__: f for f in (_assigned, _both, _negated, _turns)},
    "range": _range,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
}


@functools.cache
def _patches() -> list[Patch]:
    """The stock patches take milliseconds to work out, so they are recorded once and replayed."""
    scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl}))
    core = stock._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core}))
    places = {(id(owner), name): owner for owner, name, _ in (*scope._changes, *core._changes)}
    recorded = [(owner, name, vars(owner)[name]) for (_, name), owner in places.items()]
    core.restore()
    scope.restore()
    builder = stock.interpreter_builder
    mended = {
        "range": _range,
        "reduce": _reductions.reduce,
        "associative_scan": _reductions.scan,
        "multiple_of": _multiple_of,
    }
    libdevices = [
        module
        for name, module in sys.modules.items()
        if name.startswith("triton.language.extra") and name.endswith(".libdevice")
    ]
    return [
        *recorded,
        *_meter.PATCHES,
        *((module, name, value) for module in (tl, tl.core) for name, value in mended.items()),
        *(
            (module, name, twin(name))
            for module in libdevices
            for name, value in vars(module).items()
            if isinstance(value, types.FunctionType) and not name.startswith("_")
        ),
        (tl.dtype, "to_ir", _itself),  # Triton 3.6 forgets AMD's fp8.
        (tl.tensor, "__index__", _index),
        (tl.tensor, "__bool__", _truth),
        (JITFunction, "__call__", _called),
        (stock.InterpretedFunction, "__call__", _called),
        (JITFunction, "__get__", _bound),
        (stock, "_get_np_dtype", numpy_dtype),
        (builder, "__class__", Builder),
        # That option computes everything twice, and does nothing without TRITON_DEBUG.
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
    ]
