"""The error for a wrong call, as opposed to a failed check."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The command prints its message as one line, and exits with 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error that offers the nearest valid name, or lists them all if none is near."""
    names = list(dict.fromkeys(known))
    lowered = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.5)
    if nearest:
        return UsageError(f"unknown {kind} {name!r}; did you mean {lowered[nearest[0]]!r}?")
    return UsageError(f"unknown {kind} {name!r}; choose from {', '.join(names) or 'nothing yet'}")
