"""Replace attributes of other libraries for a while, and put back exactly what was there."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# The object, the attribute's name, and its new value.
Patch = tuple[Any, str, Any]

_ABSENT = object()


class Patches:
    """A set of patches that can be applied and undone any number of times."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = list(patches)
        self._saved: list[Patch] = []

    def apply(self) -> None:
        for owner, name, value in self._patches:
            self._saved.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, value)

    def undo(self) -> None:
        while self._saved:
            owner, name, value = self._saved.pop()
            if value is not _ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[Patches]:
    applied = Patches(patches)
    try:
        applied.apply()
        yield applied
    finally:
        applied.undo()
