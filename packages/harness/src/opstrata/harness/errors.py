"""The error for a wrong call, as opposed to a failed check."""

from collections.abc import Iterable


class UsageError(ValueError):
    """A wrong argument or option. The command prints its message as one line, and exits with 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """An error that offers the nearest valid name, or lists them all if none is near."""
    from opstrata.platforms.internal import nearest  # It imports torch, which `--help` must not.

    names = list(dict.fromkeys(known))
    if found := nearest(name, names, cutoff=0.5):
        return UsageError(f"unknown {kind} {name!r}; did you mean {found!r}?")
    return UsageError(f"unknown {kind} {name!r}; choose from {', '.join(names) or 'nothing yet'}")


def first_line(error: BaseException) -> str:
    """The start of the error's message, or the name of its class if it has none."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def in_a_line(error: BaseException) -> str:
    """As in "ValueError: x must be a matrix"."""
    name, text = type(error).__name__, first_line(error)
    return name if text == name else f"{name}: {text}"
