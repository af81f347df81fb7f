"""A table keyed by op family and mode, whose misses say what it holds."""

from typing import Generic, TypeVar

V = TypeVar("V")


class OpTable(Generic[V]):
    def __init__(self, holds: str) -> None:
        self._holds = holds
        self._entries: dict[tuple[str, str], V] = {}

    def __contains__(self, key: tuple[str, str]) -> bool:
        return key in self._entries

    def __setitem__(self, key: tuple[str, str], value: V) -> None:
        self._entries[key] = value

    def __getitem__(self, key: tuple[str, str]) -> V:
        if key not in self._entries:
            known = ", ".join(sorted(f"{family}.{mode}" for family, mode in self._entries))
            raise KeyError(f"no {self._holds} for {key[0]}.{key[1]}; known: {known or 'none'}")
        return self._entries[key]
