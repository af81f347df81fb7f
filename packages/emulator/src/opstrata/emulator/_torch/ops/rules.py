"""The table of how each op runs on the emulated GPU, and the ways to add to it."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# The native kernels, in operators.cpp. "host" runs the CPU's kernel on aliases of the tensors, and
# "direct" runs it on the tensors themselves, which suits one that touches no element. "foreach"
# does so too, and makes one step of an estimate out of the ops that this calls.
Kernel = Literal[
    "host",
    "direct",
    "foreach",
    "unsupported",
    "allocate",
    "drop_storage",
    "record_stream",
    "choose_attention",
]
Trait = Literal[
    "copy",  # It copies between devices.
    "fill",  # It fills a tensor, which for zeros needs no memory.
    "indexing",  # Its second argument is a list of indices, which may be on the host.
    "picks_slices",  # Of its first tensor it touches only slices, as `index_select` does.
    "picks_elements",  # Or only elements, as `gather` does.
    "atomic",  # It writes with atomic adds.
    "reads_value",  # The host reads its `value`, and so waits if that is on the GPU.
    "host_tensors",  # Any of its tensors may be on the host.
    "host_numbers",  # One of no dimensions may, as in any op that is not aten's.
    "division",  # Its body runs only where its second argument has an integer zero.
    "softmax",  # Its body runs only with its third argument, half_to_float.
    "product",  # It is not widened where the CPU sums in float32 anyway, and is faster.
    "scaled_sum",  # It is widened only for an alpha, or a number that must be rounded.
]

HALVES = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
COMPLEX_HALF = (torch.complex32,)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
EVERY_DTYPE = tuple({each for each in vars(torch).values() if isinstance(each, torch.dtype)})


@dataclass
class Rule:
    """How one op runs. Its dtype is that of its first tensor.

    Attributes:
        kernel: By default "host" if the CPU has a kernel or there is a body.
        traits: What the native kernel must know of it.
        refused: The dtypes that CUDA lacks.
        widened: The dtypes that are computed in float32, or complex64, and rounded once.
        with_body: The dtypes for which `body` runs in place of the CPU's kernel.
        body: Takes and gives CPU tensors, with the op's own schema.
    """

    kernel: Kernel | None = None
    traits: set[Trait] = field(default_factory=set)
    refused: set[torch.dtype] = field(default_factory=set)
    widened: set[torch.dtype] = field(default_factory=set)
    with_body: set[torch.dtype] = field(default_factory=set)
    body: Callable[..., Any] | None = None


# By an overload's name, such as "aten::add.Tensor".
RULES: defaultdict[str, Rule] = defaultdict(Rule)


def rules_for(names: str) -> list[Rule]:
    """`names` has words such as "mm", for all its overloads, "mm.out" and "mm.default".

    They are aten's, unless they start with a namespace. One that this torch lacks is passed over.
    """
    return [_rule_of(schema) for schema in _schemas(names)]


def _schemas(names: str) -> Iterator[torch.FunctionSchema]:
    for word in names.split():
        name, _, wanted = (word if "::" in word else f"aten::{word}").partition(".")
        for schema in torch._C._jit_get_schemas_for_operator(name):
            if wanted in ("", schema.overload_name or "default"):
                yield schema


def _rule_of(schema: torch.FunctionSchema) -> Rule:
    return RULES[f"{schema.name}.{schema.overload_name}".removesuffix(".")]


def use_kernel(kernel: Kernel, names: str) -> None:
    for rule in rules_for(names):
        rule.kernel = kernel


def give_trait(trait: Trait, names: str) -> None:
    for rule in rules_for(names):
        rule.traits.add(trait)


def refuse(dtypes: Iterable[torch.dtype], names: str) -> None:
    for rule in rules_for(names):
        rule.refused.update(dtypes)


def widen(dtypes: Iterable[torch.dtype], names: str) -> None:
    for rule in rules_for(names):
        rule.widened.update(dtypes)


def wide(tensor: Any) -> Any:
    """For a body: a tensor, or None, in the dtype in which it is computed."""
    return tensor.float() if tensor is not None and tensor.dtype in HALVES else tensor


def body(names: str, dtypes: Iterable[torch.dtype] = EVERY_DTYPE) -> Callable[[F], F]:
    """The function runs in place of the CPU's kernel, as one piece of the GPU's work."""

    def register(function: F) -> F:
        for rule in rules_for(names):
            rule.body, rule.with_body = function, set(dtypes)
        return function

    return register


def formula(names: str, dtypes: Iterable[torch.dtype] = EVERY_DTYPE) -> Callable[[F], F]:
    """A body that only returns its results, and serves an op's in-place and `out=` forms too."""

    def register(function: F) -> F:
        for schema in _schemas(names):
            rule = _rule_of(schema)
            rule.body, rule.with_body = function, set(dtypes)
            if outs := [argument.name for argument in schema.arguments if argument.is_out]:
                rule.body = functools.partial(_into_outs, function, outs)
                if any(argument.name == "out_dtype" for argument in schema.arguments):
                    rule.body = functools.partial(_in_dtype_of_out, function)
            elif schema.name.endswith("_"):
                rule.body = functools.partial(_in_place, function)
        return function

    return register


def _into_outs(function: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
    outs = tuple(kwargs.pop(name) for name in names)
    results = function(*args, **kwargs)
    for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
        if out.shape != result.shape:
            out.resize_(result.shape)
        _store(out, result)
    return outs if len(outs) > 1 else outs[0]


def _in_dtype_of_out(
    function: Callable[..., Any], *args: Any, out: torch.Tensor, **kwargs: Any
) -> Any:
    call = inspect.signature(function).bind(*args, **kwargs)
    if (named := call.arguments.get("out_dtype")) not in (None, out.dtype):
        raise RuntimeError(f"out_dtype must match output matrix type, got {named} and {out.dtype}")
    call.arguments["out_dtype"] = out.dtype
    return _into_outs(function, ["out"], *call.args, out=out, **call.kwargs)


def _in_place(function: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
    return _store(target, function(target, *args, **kwargs))


def _store(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    return target.copy_(result)
