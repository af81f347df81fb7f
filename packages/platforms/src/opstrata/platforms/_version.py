"""The pair (major, minor), as the engines' views give an architecture."""

from typing import NamedTuple


class Version(NamedTuple):
    """A tuple of two named numbers.

    It compares as any tuple does. The comparisons are written out because torch 2.11 cannot
    trace those that a named tuple inherits.
    """

    major: int
    minor: int

    def __lt__(self, other: tuple[int, ...]) -> bool:
        return (self.major, self.minor) < tuple(other)

    def __le__(self, other: tuple[int, ...]) -> bool:
        return (self.major, self.minor) <= tuple(other)

    def __gt__(self, other: tuple[int, ...]) -> bool:
        return (self.major, self.minor) > tuple(other)

    def __ge__(self, other: tuple[int, ...]) -> bool:
        return (self.major, self.minor) >= tuple(other)
