"""A list that says when it may have lost items."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex, TypeVar

_Item = TypeVar("_Item")


class WatchedList(list[_Item]):
    """Calls `on_removal` after each method that can take an item out."""

    def __init__(self, items: Iterable[_Item], on_removal: Callable[[], None]) -> None:
        super().__init__(items)
        self._on_removal = on_removal

    def clear(self) -> None:
        super().clear()
        self._on_removal()

    def pop(self, index: SupportsIndex = -1) -> _Item:
        item = super().pop(index)
        self._on_removal()
        return item

    def remove(self, item: _Item) -> None:
        super().remove(item)
        self._on_removal()

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        super().__delitem__(index)
        self._on_removal()

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._on_removal()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain list."""
        return list, (list(self),)
