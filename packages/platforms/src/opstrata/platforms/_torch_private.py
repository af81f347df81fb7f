"""The private torch names that this package needs, each with its reason."""

from collections.abc import Callable
from typing import TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])


def constant_under_compile(function: F) -> F:
    """Have Dynamo call the function while it traces, and keep the result.

    `torch.compiler.assume_constant_result` sets the same mark, but imports torch._dynamo to do
    it, which takes seconds and imports triton.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def plugin_device_type() -> str:
    """The name that an out-of-tree backend gave to torch's PrivateUse1. No public call tells it."""
    return torch._C._get_privateuse1_backend_name()
