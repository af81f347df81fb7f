"""Find the source line of an operation from the locations that are printed with the IR."""

import re
from dataclasses import dataclass

_DEFINITION = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_ALIAS_OR_LINE = re.compile(r'(#loc\d*)|"((?:[^"\\]|\\.)*)":(\d+)')
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int


class Locations:
    """The locations of one module. `library` is the folder of Triton's own functions."""

    def __init__(self, text: str, library: str) -> None:
        self._definitions = dict(_DEFINITION.findall(text))
        self._library = library

    def source_line(self, location: str) -> SourceLine:
        """The innermost line that is the user's: for `tl.sum(x)`, not the line inside `sum`."""
        return next(iter(self.users_lines(location) or self.lines(location)), SourceLine("", 0))

    def users_lines(self, location: str) -> list[SourceLine]:
        """Those of `lines` that are not in Triton's own functions."""
        return [line for line in self.lines(location) if not line.file.startswith(self._library)]

    def lines(self, location: str) -> list[SourceLine]:
        """Each line that a location names, a callee's before its caller's."""
        found = []
        for alias, file, line in _ALIAS_OR_LINE.findall(location):
            if alias:
                found += self.lines(self._definitions.get(alias, ""))
            else:
                found.append(SourceLine(unescaped(file), int(line)))
        return found


def unescaped(text: str) -> str:
    """MLIR writes each byte that is not plain ASCII as a backslash and two hex digits."""

    def byte(match: re.Match[bytes]) -> bytes:
        return b"\\" if match[1] == b"\\" else bytes([int(match[1], 16)])

    return _ESCAPE.sub(byte, text.encode()).decode(errors="replace")
