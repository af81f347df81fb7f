"""Tell whether a reference holds some integers against positions, as `arange(n) < lengths` does."""

from typing import Any

from torch import Tensor

from opstrata.harness.nesting import Arguments, tensors_in
from opstrata.verify import _torch
from opstrata.verify._oracle import aten
from opstrata.verify._oracle.accidents import watched_results
from opstrata.verify._subject import Subject

_COMPARISONS = ("lt", "le", "gt", "ge")


def bounds_positions(subject: Subject, arguments: Arguments, integers: Tensor) -> bool:
    """`integers` is one of the arguments."""
    with _Follower(integers) as follower:
        watched_results(subject, arguments)
    return bool(follower.have_met)


class _Follower(_torch.DispatchMode):
    """Follows what is computed from the integers, and what from an `arange`."""

    def __init__(self, integers: Tensor) -> None:
        super().__init__()
        self.have_met = False
        self._from_integers = {integers.untyped_storage()}
        self._from_arange: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), aten.name_of(func)
        given, made = ({t.untyped_storage() for t in tensors_in(each)} for each in (args, result))
        has_integers, has_positions = given & self._from_integers, given & self._from_arange
        if name in _COMPARISONS and has_integers and has_positions:
            self.have_met = True
        if has_integers:
            self._from_integers |= made
        elif has_positions or name == "arange":
            self._from_arange |= made
        return result
