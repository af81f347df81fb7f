"""Serve tensor subclasses, such as DTensor, which know torch's own ops but not an `@op`."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

from opstrata.core import _torch
from opstrata.core._results import tensors_in
from opstrata.core._spec import Function


class SubclassFallback:
    """Offers a subclass the op itself, and runs the reference for one that cannot take it.

    Args:
        kernel: The op's function that the dispatcher runs in the end.
    """

    def __init__(self, kernel: Function) -> None:
        self._kernel = kernel
        self._need_reference: set[frozenset[type]] = set()

    def needs_reference(self, values: Iterable[Any]) -> bool:
        """Whether these arguments are of types that have failed to take the op."""
        return subclasses_among(values) in self._need_reference

    def serve(
        self,
        subclasses: frozenset[type],
        dispatch: Callable[[], Any],
        reference: Callable[[], Any],
        *,
        mutates: bool,
    ) -> Any:
        if subclasses in self._need_reference:
            return reference()
        try:
            return dispatch()
        except Exception as error:
            # After any other error, a mutation may have happened already.
            is_refusal = not mutates or isinstance(error, NotImplementedError | TypeError)
            if not is_refusal or self._is_from_kernel(error):
                raise
            result = reference()
        self._need_reference.add(subclasses)
        return result

    def _is_from_kernel(self, error: Exception) -> bool:
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_code is self._kernel.__code__ for frame, _ in frames)


def subclasses_among(values: Iterable[Any]) -> frozenset[type]:
    """The types among these arguments that handle ops themselves."""
    return frozenset(type(each) for each in tensors_in(values) if _torch.has_own_dispatch(each))
