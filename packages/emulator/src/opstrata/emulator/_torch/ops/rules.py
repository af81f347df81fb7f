"""The table of how each op runs on the emulated GPU, and the ways to add to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# The native kernels, in operators.cpp. "host" runs the CPU's kernel on aliases of the tensors, and
# "direct" runs it on the tensors themselves, which suits one that touches no element.
Kernel = Literal["host", "direct", "unsupported", "allocate", "drop_storage", "record_stream"]
Trait = Literal[
    "collective",  # Its body is called in a capture too, and a replay waits for its work.
    "copy",  # It copies between devices.
    "fill",  # It fills a tensor, which for zeros needs no memory.
    "indexing",  # Its second argument is a list of indices, which may be on the host.
    "host_tensors",  # Any of its tensors may be on the host.
    "no_host_numbers",  # Not even a tensor of no dimensions may.
    "product",  # It is not widened where the CPU sums in float32 anyway, and is faster.
    "scaled_sum",  # It is not widened where its third argument, alpha, is 1.
]

HALVES = (torch.float16, torch.bfloat16)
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
    found = []
    for word in names.split():
        name, _, wanted = (word if "::" in word else f"aten::{word}").partition(".")
        for schema in torch._C._jit_get_schemas_for_operator(name):
            if wanted in ("", schema.overload_name or "default"):
                found.append(RULES[f"{name}.{schema.overload_name}".removesuffix(".")])
    return found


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


def body(names: str, dtypes: Iterable[torch.dtype] = EVERY_DTYPE) -> Callable[[F], F]:
    """The function runs in place of the CPU's kernel, as one piece of the GPU's work."""

    def register(function: F) -> F:
        for rule in rules_for(names):
            rule.body, rule.with_body = function, set(dtypes)
        return function

    return register
