"""When a loaded profile may call a kernel's slow `prepare` inside a call."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from opstrata.core._schema.schema import Function
from opstrata.core._selection.kernel import Kernel
from opstrata.core._torch.tracing import tree_leaves


class Preparations:
    """Decides for which calls a profile's winner may run its slow `prepare`.

    Loading a profile asks for its winners to be prepared, but not anew for each number. So among
    calls that are alike in all but their numbers and sizes, only those with the first one's
    numbers are prepared for. A call with another temperature goes to the next kernel at once.
    """

    def __init__(self) -> None:
        self._first_numbers: dict[Hashable, list[Any]] = {}

    def preparing(self, kernel: Kernel, accepts: Function) -> Function:
        """`accepts`, which on a refusal prepares the kernel if that is allowed, and asks again."""

        def accepts_once_prepared(*args: Any, **kwargs: Any) -> object:
            if accepts(*args, **kwargs):
                return True
            if kernel.prepare is None or not self._is_allowed(kernel, [*args, *kwargs.values()]):
                return False
            kernel.prepare(*args, **kwargs)
            return accepts(*args, **kwargs)

        return accepts_once_prepared

    def _is_allowed(self, kernel: Kernel, values: list[Any]) -> bool:
        numbers = [each for each in tree_leaves(values) if type(each) in (int, float)]
        key = kernel.name, tuple(frozenset(map(_less_numbers, tree_leaves(v))) for v in values)
        return self._first_numbers.setdefault(key, numbers) == numbers


def _less_numbers(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.ndim
    return type(value) if type(value) in (int, float) or not isinstance(value, Hashable) else value
