"""Set attributes for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]
_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    undo: list[Patch] = []
    try:
        for owner, name, value in patches:
            before = type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            undo.append((owner, name, before))
        yield
    finally:
        for owner, name, before in reversed(undo):
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
