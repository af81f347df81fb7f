"""Spell names, lists and tables for people."""

import unicodedata
from collections.abc import Iterable, Sequence

_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def plain(text: object) -> str:
    """Control characters are spelled out, so that a name cannot move the cursor or end a line."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
        for character in str(text)
    )


def listed(words: Iterable[str]) -> str:
    """As in "q, k and v"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def counted(count: int, noun: str) -> str:
    """As in "1 case" and "2 cases"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def short_name(op_name: str) -> str:
    """An op of the catalogue goes by its bare name."""
    return op_name.removeprefix("opstrata::")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns are text and the rest figures. A row may stop early."""
    count = max(map(len, rows), default=0)
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(count)]
    return [
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]
