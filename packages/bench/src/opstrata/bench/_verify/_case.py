"""A recipe for one call, and the short text that names it on the command line."""

import ast
import re
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opstrata.bench._errors import UsageError, unknown
from opstrata.bench._verify._layouts import LAYOUTS
from opstrata.bench._verify._values import KINDS

ALL = "all"
RANKS = ("1d", "3d")
CHECKS = ("state", "compiled", "graph")
Pairs = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Case:
    """As text: `tokens=5 hidden=200 x:padded x:large +eps=0.5`."""

    sizes: Pairs = ()
    layouts: Pairs = ()  # An argument, or ALL, and its layout.
    values: Pairs = ()
    options: Pairs = ()
    rank: str | None = None
    check: str | None = None
    shape: int = 0  # The standard shape that gives whatever `sizes` does not.
    format: int = 0  # Among the kernel's formats of this dtype.
    draw: int = 0  # Added to the seed.
    # The size that makes this case costly, if one does; and whether it is worth a slow `prepare`.
    grown: str | None = field(default=None, compare=False)
    prepare: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        words = [f"{key}={size}" for key, size in self.sizes]
        words += [
            f"{name}#{n}" for name in ("shape", "format", "draw") if (n := getattr(self, name))
        ]
        words += [f"{name}:{kind}" for name, kind in (*self.layouts, *self.values)]
        words += [f"+{name}={_spelled(value)}" for name, value in self.options]
        return " ".join([*words, *filter(None, (self.rank, self.check))]) or "plain"

    @property
    def deviations(self) -> int:
        return len(
            (*self.layouts, *self.values, *self.options, *filter(None, (self.rank, self.check)))
        )

    @property
    def intricacy(self) -> int:
        """A change to one argument says more about a bug than a change to all."""
        return 2 * self.deviations + sum(name == ALL for name, _ in (*self.layouts, *self.values))

    @property
    def digest(self) -> int:
        """Spreads arbitrary choices over the cases, the same way in every process."""
        return zlib.crc32(str(self).encode())

    def resized(self, /, **sizes: int) -> "Case":
        return replace(self, sizes=tuple({**dict(self.sizes), **sizes}.items()))

    def opting(self, /, **options: Any) -> "Case":
        return replace(self, options=tuple({**dict(self.options), **options}.items()))

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)


def parse_case(text: str) -> Case:
    case = Case(prepare=True)
    for word in text.split():
        if match := re.fullmatch(r"(\w+)=(-?\d+)", word):
            case = case.resized(**{match[1]: int(match[2])})
        elif match := re.fullmatch(r"(shape|format|draw)#(\d+)", word):
            case = case.but(**{match[1]: int(match[2])})
        elif match := re.fullmatch(r"\+(\w+)=(.+)", word):
            case = case.but(options=(*case.options, (match[1], _value(match[2]))))
        elif match := re.fullmatch(r"([\w\[\]]+):(.+)", word):
            if match[2] not in (*LAYOUTS, *KINDS):
                raise unknown("layout or kind of values", match[2], [*LAYOUTS, *KINDS])
            part = "layouts" if match[2] in LAYOUTS else "values"
            case = case.but(**{part: (*getattr(case, part), match.groups())})
        elif word in RANKS or word in CHECKS:
            case = case.but(**{"rank" if word in RANKS else "check": word})
        elif word != "plain":
            raise UsageError(
                f"cannot read {word!r} in the case; write it as a report does, such as "
                "'tokens=5 hidden=200 x:padded +eps=0.5'"
            )
    return case


def _spelled(value: Any) -> str:
    return repr(value).replace(" ", "\\x20" if isinstance(value, str) else "")


def _value(text: str) -> Any:
    if isinstance(dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype):
        return dtype
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
