"""Keep the emulator's own Python from whatever watches the user's program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def unobserved() -> Iterator[None]:
    """No function mode or dispatch mode sees what runs within."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def untraced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would trace a kernel that is reached from a function with a graph break.

    Unlike `torch.compiler.disable`, this imports Dynamo only at the first call.
    """

    def call(*values: Any) -> Any:
        return kernel(*values)

    disabled: Callable[..., Any] = torch._disable_dynamo(call)  # type: ignore[attr-defined]
    return disabled
