"""A recipe for one call, and the short text that names it on the command line."""

import ast
import enum
import re
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opstrata.harness.errors import UsageError, unknown
from opstrata.verify._inputs.integers import INTEGER_KINDS
from opstrata.verify._inputs.layouts import LAYOUTS
from opstrata.verify._inputs.numbers import NUMBER_KINDS
from opstrata.verify._inputs.values import FLOAT_KINDS

ALL = "all"  # In place of a tensor's path.
RANKS = ("1d", "3d", "split")
Pairs = tuple[tuple[str, Any], ...]

_VALUE_KINDS = (*FLOAT_KINDS, *INTEGER_KINDS, *NUMBER_KINDS)
_NUMBERED = ("shape", "format", "draw", "config")


class Check(enum.Enum):
    """What a case does beyond one judged call."""

    EXAMPLE = "example"
    IN_PLACE = "in-place"
    STATE = "state"
    RANDOM = "random"
    CROWDED = "crowded"
    FLOAT64 = "float64"
    COMPILED = "compiled"
    GRAPH = "graph"
    STREAM = "stream"
    BACKWARD = "backward"
    HOST = "host"
    OVERFLOW = "overflow"
    GRID = "grid"
    BINARIES = "binaries"
    BATCH = "batch"


@dataclass(frozen=True)
class Case:
    """How one call departs from a standard shape. As text: `tokens=5 x:padded x:large +eps=0.5`.

    Attributes:
        sizes: Each integer of the shape, by its key.
        layouts: A tensor's path, or ALL, and its layout in memory.
        values: A tensor's path, or ALL, and the kind of values that it holds.
        options: An argument's name, and its value.
        rank: One of RANKS, if there is one row, or the rows or the columns are split in two.
        check: What is done with the call, if it is more than judging its results.
        along: The key of the size that the check moves, if it moves one.
        shape: The number of the standard shape that gives whatever `sizes` does not.
        format: The number of the format, among the kernel's for this dtype.
        draw: What is added to the seed.
        config: Which of an autotuner's configs runs, from 1. With 0 the sizes pick one.
        grown: The key of the size that makes this case costly, if one does.
        is_worth_preparing: Whether a kernel's slow `prepare` should be called for it.
        is_tentative: Whether the kernel may not be meant for it. Then being wrong is a hazard.
    """

    sizes: Pairs = ()
    layouts: Pairs = ()
    values: Pairs = ()
    options: Pairs = ()
    rank: str | None = None
    check: Check | None = None
    along: str | None = None
    shape: int = 0
    format: int = 0
    draw: int = 0
    config: int = 0
    grown: str | None = field(default=None, compare=False)
    is_worth_preparing: bool = field(default=False, compare=False)
    is_tentative: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        words = [f"{key}={size}" for key, size in self.sizes]
        words += [f"{name}#{getattr(self, name)}" for name in _NUMBERED if getattr(self, name)]
        words += [f"{name}:{kind}" for name, kind in (*self.layouts, *self.values)]
        words += [f"+{name}={_spelled(value)}" for name, value in self.options]
        if self.rank is not None:
            words.append(self.rank)
        if self.check is not None:
            words.append(self.check.value + (f"@{self.along}" if self.along else ""))
        return " ".join(words) or "plain"

    @property
    def deviations(self) -> int:
        """In how many ways, sizes apart, it differs from an ordinary call."""
        extras = [each for each in (self.rank, self.check) if each is not None]
        return len(self.layouts) + len(self.values) + len(self.options) + len(extras)

    @property
    def intricacy(self) -> int:
        """Orders failures, the lowest first. A change to all tensors counts more than to one."""
        return 2 * self.deviations + sum(name == ALL for name, _ in (*self.layouts, *self.values))

    @property
    def digest(self) -> int:
        """Spreads arbitrary choices over the cases, the same way in every process."""
        return zlib.crc32(str(self).encode())

    @property
    def config_number(self) -> int:
        """From 0. It stays when a layout or a value is left out, in the search for a cause."""
        return self.config - 1 if self.config else Case(self.sizes).digest

    def size(self, key: str) -> int:
        return int(dict(self.sizes)[key])

    def resized(self, /, **sizes: int) -> "Case":
        """A copy with these sizes."""
        return replace(self, sizes=tuple({**dict(self.sizes), **sizes}.items()))

    def opting(self, /, **options: Any) -> "Case":
        """A copy with these values of the arguments that are not tensors."""
        return replace(self, options=tuple({**dict(self.options), **options}.items()))

    def laid_out(self, path: str, layout: str) -> "Case":
        """A copy in which this tensor has one of LAYOUTS."""
        return replace(self, layouts=(*self.layouts, (path, layout)))

    def holding(self, path: str, kind: str) -> "Case":
        """A copy in which this tensor holds values of this kind."""
        return replace(self, values=(*self.values, (path, kind)))

    def but(self, **changes: Any) -> "Case":
        """A copy with these fields replaced."""
        return replace(self, **changes)


def parse_case(text: str) -> Case:
    """The reverse of `str(case)`. Raises UsageError for a word that it cannot read."""
    case = Case(is_worth_preparing=True)
    checks = {check.value: check for check in Check}
    for word in text.split():
        name, _, along = word.partition("@")
        if match := re.fullmatch(r"(\w+)=(-?\d+)", word):
            case = case.resized(**{match[1]: int(match[2])})
        elif match := re.fullmatch(rf"({'|'.join(_NUMBERED)})#(\d+)", word):
            case = case.but(**{match[1]: int(match[2])})
        elif match := re.fullmatch(r"\+(\w+)=(.+)", word):
            case = case.opting(**{match[1]: _value(match[2])})
        elif match := re.fullmatch(r"(\w\S*):([^:]+)", word):
            case = _with_tensor(case, match[1], match[2])
        elif word in RANKS:
            case = case.but(rank=word)
        elif name in checks:
            case = case.but(check=checks[name], along=along or None)
        elif word != "plain":
            raise UsageError(
                f"cannot read {word!r} in the case; write it as a report does, such as "
                "'tokens=5 hidden=200 x:padded +eps=0.5'"
            )
    return case


def _with_tensor(case: Case, path: str, word: str) -> Case:
    if word in LAYOUTS:
        return case.laid_out(path, word)
    if word in _VALUE_KINDS:
        return case.holding(path, word)
    raise unknown("layout or kind of values", word, [*LAYOUTS, *_VALUE_KINDS])


def _spelled(value: Any) -> str:
    """With no space in it."""
    return repr(value).replace(" ", "\\x20" if isinstance(value, str) else "")


def _value(text: str) -> Any:
    if isinstance(dtype := getattr(torch, text.removeprefix("torch."), None), torch.dtype):
        return dtype
    try:
        return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
