"""What a kernel may take for granted: the user says so with `assume=`, or a failure shows it."""

import enum
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from opstrata.harness.errors import UsageError, in_a_line, unknown
from opstrata.harness.text import listed


class Premise(enum.Enum):
    """A property of a call's tensors. The values are the words that `assume=` takes."""

    CONTIGUOUS = "contiguous"
    COLUMN_MAJOR = "column_major"
    UNIT_STRIDE = "unit_stride"
    ALIGNED = "aligned"
    INT32_OFFSETS = "int32_offsets"
    FINITE = "finite"
    USUAL_INTEGERS = "usual_integers"


# For each premise, how it reads of all tensors, and of some.
_PHRASES = {
    Premise.CONTIGUOUS: ("contiguous tensors", "contiguous {}"),
    Premise.COLUMN_MAJOR: ("column-major tensors", "column-major {}"),
    Premise.UNIT_STRIDE: ("stride(-1) == 1", "stride(-1) == 1 for {}"),
    Premise.ALIGNED: ("16-byte alignment", "16-byte alignment of {}"),
    Premise.INT32_OFFSETS: ("offsets below 2^31", "offsets below 2^31 in {}"),
    Premise.FINITE: ("no NaN or infinity", "no NaN or infinity in {}"),
    Premise.USUAL_INTEGERS: ("no negated or extreme integers", "no negated or extreme {}"),
}


@dataclass(frozen=True)
class Assumption:
    """A premise about one tensor, by its path, or with None about all."""

    premise: Premise
    tensor: str | None = None

    def covers(self, premise: Premise, path: str | None) -> bool:
        if premise != self.premise:
            return False
        if self.tensor is None or path is None:
            return self.tensor is None
        return path == self.tensor or path.startswith((f"{self.tensor}[", f"{self.tensor}."))


@dataclass(frozen=True)
class Assumptions:
    """Premises by name, and the user's own conditions, which are functions of the arguments."""

    named: tuple[Assumption, ...] = ()
    conditions: tuple[Callable[..., Any], ...] = ()

    def hold(self, premise: Premise, path: str | None = None) -> bool:
        """Whether it is assumed of this tensor, or with None of all."""
        return any(each.covers(premise, path) for each in self.named)

    def admit(self, arguments: dict[str, Any]) -> bool:
        """Whether a call meets each condition. One may take the arguments that it needs by name."""
        for condition in self.conditions:
            parameters = inspect.signature(condition).parameters
            try:
                if parameters.keys() <= arguments.keys():
                    is_met = bool(condition(**{name: arguments[name] for name in parameters}))
                else:
                    is_met = bool(_call_in_order(condition, arguments))
            except Exception as error:
                raise UsageError(f"assume: {_name(condition)} raised {in_a_line(error)}") from error
            if not is_met:
                return False
        return True

    def and_also(self, more: Iterable[Assumption]) -> "Assumptions":
        return Assumptions(tuple(dict.fromkeys([*self.named, *more])), self.conditions)

    def words(self) -> tuple[str, ...]:
        """As `assume=` takes them, with each condition by its name."""
        return (*spelled(self.named), *(f"{_name(each)}()" for each in self.conditions))


def _call_in_order(condition: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """With as many of the arguments as it takes."""
    parameters = inspect.signature(condition).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return condition(*arguments.values())
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return condition(**arguments)
    return condition(*list(arguments.values())[: len(parameters)])


def _name(condition: Callable[..., Any]) -> str:
    return str(getattr(condition, "__name__", "condition"))


def parse_assumptions(assume: Any) -> Assumptions:
    """From a word such as "unit_stride:q,k", a function, or several of those."""
    if isinstance(assume, str) or not isinstance(assume, Iterable):
        assume = [] if assume is None else [assume]
    named: list[Assumption] = []
    conditions = []
    for each in assume:
        if isinstance(each, str):
            named += _parse(each)
        elif callable(each):
            conditions.append(each)
        else:
            raise UsageError(f"assume takes words such as 'contiguous' and functions, not {each!r}")
    return Assumptions(tuple(named), tuple(conditions))


def _parse(text: str) -> list[Assumption]:
    word, has_tensors, tensors = (part.strip() for part in text.partition(":"))
    known = [premise.value for premise in Premise]
    if word not in known:
        raise unknown("assumption", word, known)
    if not has_tensors:
        return [Assumption(Premise(word))]
    return [Assumption(Premise(word), tensor.strip()) for tensor in tensors.split(",")]


def spelled(assumptions: Iterable[Assumption]) -> list[str]:
    """The fewest words for `assume=` that say all of these."""
    return [
        premise.value if tensors is None else f"{premise.value}:{','.join(tensors)}"
        for premise, tensors in _grouped(assumptions).items()
    ]


def phrased(words: Iterable[str]) -> str:
    """What `Assumptions.words` gave, as prose: "contiguous x, and stride(-1) == 1 for q and k"."""
    named: list[Assumption] = []
    conditions = []
    for word in words:
        try:
            named += _parse(word)
        except UsageError:
            conditions.append(word)
    phrases = []
    for premise, tensors in _grouped(named).items():
        of_all, of_some = _PHRASES[premise]
        phrases.append(of_all if tensors is None else of_some.format(listed(tensors)))
    return ", and ".join([*phrases, *dict.fromkeys(conditions)])


def _grouped(assumptions: Iterable[Assumption]) -> dict[Premise, list[str] | None]:
    """For each premise its tensors, or None for all, less those that a stronger one covers."""
    given = Assumptions(tuple(assumptions))
    groups: dict[Premise, list[str] | None] = {}
    for premise in Premise:
        if given.hold(premise):
            groups[premise] = None
            continue
        tensors = [each.tensor for each in given.named if each.premise == premise and each.tensor]
        if premise == Premise.UNIT_STRIDE:
            tensors = [path for path in tensors if not given.hold(Premise.CONTIGUOUS, path)]
        if tensors:
            groups[premise] = list(dict.fromkeys(tensors))
    return groups
