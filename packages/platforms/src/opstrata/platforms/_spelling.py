"""What to say of a name that is not known."""

import difflib
from collections.abc import Collection, Iterable


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that is most like this one, whatever their case, if any is near."""
    by_lower_case = {each.lower(): each for each in known}
    found = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[found[0]] if found else None


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to end a message with, or nothing."""
    found = nearest(name, known, cutoff)
    return "" if found is None else f" Did you mean {found!r}?"


def unknown(what: str, name: object, known: Collection[str]) -> ValueError:
    """An error that offers the nearest name, and lists them all."""
    found = nearest(name, known)
    hint = "known" if found is None else f"did you mean {found!r}? Known"
    return ValueError(f"unknown {what} {name!r}; {hint}: {', '.join(known)}")
