"""Suggestions for misspelt names."""

import difflib
import warnings
from collections.abc import Collection, Iterable


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


_warned: set[tuple[str, str]] = set()


def warn_of_typos(setting: str, names: Iterable[str], known: Collection[str]) -> None:
    """Warn once of each near miss. Any other unknown name may simply be registered later."""
    for name in names:
        if name not in known and (setting, name) not in _warned:
            suggestion = did_you_mean(name, known, cutoff=0.85)
            if suggestion:
                _warned.add((setting, name))
                message = f"{setting} names {name!r}, which is not registered.{suggestion}"
                warnings.warn(message, stacklevel=2)
