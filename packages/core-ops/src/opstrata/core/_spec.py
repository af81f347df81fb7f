"""What an op's author gave."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opstrata.core._schema import Schema

Function = Callable[..., Any]


@dataclass(frozen=True)
class Spec:
    """All that one registration says of an op.

    Attributes:
        function: The body, which for an `@op` is the reference.
        schema: Its parameters and results.
        fake: Describes the results without computing them. It takes the op's own arguments.
        given_fake: What the author wrote for that: a function, an `out_shape`, or None.
        contiguous: Whether the fake promises contiguous results.
        selects: True for an `@op`, which has kernels. Any other op is called opaque.
        dispatch_key: The one backend that the body serves, or None for all.
        tags: As torch takes them.
        is_internal: Whether it only passes its calls on to another op, and so is never watched.
    """

    function: Function
    schema: Schema
    fake: Function | None
    given_fake: object = None
    contiguous: bool = False
    selects: bool = False
    dispatch_key: str | None = None
    tags: tuple[torch.Tag, ...] = ()
    is_internal: bool = False

    @property
    def as_torch_sees_it(self) -> tuple[Any, ...]:
        """If this changes, the op must be defined anew."""
        return str(self.schema), self.dispatch_key, self.tags, self.selects
